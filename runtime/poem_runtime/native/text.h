/* The runner's output, and its one way to fail. */
#pragma once

#include <stdarg.h>

#include "system.h"

enum { STANDARD_OUTPUT = 1, STANDARD_ERROR = 2 };

static struct {
    long file;
    size_t used;
    char bytes[1 << 14];
} sink;

static void flush(void) {
    for (size_t done = 0; done < sink.used;) {
        long wrote = system_call(SYS_WRITE, sink.file, (long)sink.bytes + done, sink.used - done, 0, 0);
        if (wrote < 0) system_call(SYS_EXIT_GROUP, 1, 0, 0, 0, 0);
        done += wrote;
    }
    sink.used = 0;
}

static _Noreturn void finish(int status) {
    flush();
    for (;;) system_call(SYS_EXIT_GROUP, status, 0, 0, 0, 0);
}

__attribute__((noinline)) static void put(char byte) {
    if (sink.used == sizeof sink.bytes) flush();
    sink.bytes[sink.used++] = byte;
}

static void put_bytes(const void *bytes, size_t size) {
    for (size_t at = 0; at < size; at++) put(((const char *)bytes)[at]);
}

static void put_text(const char *text) {
    while (*text) put(*text++);
}

static void put_digits(size_t value, int at_least) {
    if (value >= 10 || at_least > 1) put_digits(value / 10, at_least - 1);
    put('0' + value % 10);
}

static void put_fixed(double value, int decimals) {
    uint32_t scale = 1;
    for (int place = 0; place < decimals; place++) scale *= 10;
    if (value < 0) put('-'), value = -value;
    value += 0.5 / scale;
    put_digits((uint32_t)value, 1);
    if (decimals) put('.'), put_digits((uint32_t)((value - (uint32_t)value) * scale), decimals);
}

/* Nine significant digits, which give back any float exactly. */
static void put_real(double value) {
    int exponent = 0;
    for (; __builtin_fabs(value) >= 10; value /= 10) exponent++;
    for (; value != 0 && __builtin_fabs(value) < 1; value *= 10) exponent--;
    put_fixed(value, 8);
    if (exponent) put('e'), put_fixed(exponent, 0);
}

static void put_json_string(const char *text) {
    put('"');
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        if (*at < ' ' || *at == '"' || *at == '\\')
            put_text("\\u00"), put('0' + *at / 16), put("0123456789abcdef"[*at % 16]);
        else put(*at);
    }
    put('"');
}

/* %s text, %d an int, %z a size_t, %0 to %9 a double with that many decimals, and for JSON: %j a string, %b a truth
 * value and %g a double. A null string, a negative truth value and a double that is not finite all print as null. */
static void say_list(const char *format, va_list values) {
    for (; *format; format++) {
        char kind = *format == '%' ? *++format : 0;
        if (!kind) {
            put(*format);
        } else if (kind == 'd') {
            put_fixed(va_arg(values, int), 0);
        } else if (kind == 'z') {
            put_digits(va_arg(values, size_t), 1);
        } else if (kind == 'b') {
            int truth = va_arg(values, int);
            put_text(truth < 0 ? "null" : truth ? "true" : "false");
        } else if (kind == 's' || kind == 'j') {
            const char *text = va_arg(values, const char *);
            if (text && kind == 'j') put_json_string(text);
            else put_text(text ? text : "null");
        } else {
            double value = va_arg(values, double);
            if (!__builtin_isfinite(value)) put_text("null");
            else if (kind == 'g') put_real(value);
            else put_fixed(value, kind - '0');
        }
    }
}

static void say(const char *format, ...) {
    va_list values;
    va_start(values, format);
    say_list(format, values);
    va_end(values);
}

static void complain(const char *format, ...) {
    va_list values;
    va_start(values, format);
    flush();
    sink.file = STANDARD_ERROR;
    put_text("poem-run: "), say_list(format, values), put('\n');
    flush();
    sink.file = STANDARD_OUTPUT;
    va_end(values);
}

#define FAIL(...) (complain(__VA_ARGS__), finish(1))

/* What follows the first `wanted` in `text`, or NULL. */
static const char *after(const char *text, const char *wanted) {
    for (; text && *text; text++) {
        size_t at = 0;
        while (wanted[at] && text[at] == wanted[at]) at++;
        if (!wanted[at]) return text + at;
    }
    return NULL;
}

/* Skip blanks and read a number, advancing `text`. Gives -1 if there is none, or if it does not fit. */
static int32_t read_number(const char **text) {
    int64_t value = -1;
    while (**text == ' ' || **text == '\t') ++*text;
    for (; **text >= '0' && **text <= '9' && value <= INT32_MAX; ++*text) value = MAX(value, 0) * 10 + (**text - '0');
    return value > INT32_MAX ? -1 : value;
}

static bool same_letters(const char *a, const char *b) {
#define LOWER(letter) ((letter) >= 'A' && (letter) <= 'Z' ? (letter) + 'a' - 'A' : (letter))
    while (*a && LOWER(*a) == LOWER(*b)) a++, b++;
    return !*a && !*b;
}

static void *allocate(uint64_t size) {
    void *memory = size < PTRDIFF_MAX ? map(MAX(size, 1), -1) : NULL;
    if (!memory) FAIL("out of memory");
    return memory;
}
