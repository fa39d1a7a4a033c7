#pragma once

#include "system.h"

typedef struct {
    double key;
    int32_t index;
} keyed;

/* Shell sort, smallest key first. */
static void sort(keyed *items, int32_t count) {
    for (int32_t gap = count / 2; gap; gap = gap == 2 ? 1 : gap * 5 / 11)
        for (int32_t next = gap; next < count; next++)
            for (int32_t at = next; at >= gap && items[at].key < items[at - gap].key; at -= gap) {
                keyed larger = items[at - gap];
                items[at - gap] = items[at], items[at] = larger;
            }
}
