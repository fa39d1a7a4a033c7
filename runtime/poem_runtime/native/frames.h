/* The canonical frames of poem_runtime/frames.py. The places at which they sample the distance field are embedded. */
#pragma once

#include "sort.h"

/* The eigenvectors of a symmetric matrix, by Jacobi's rotations, as columns in order of rising eigenvalue. */
static void eigenvectors(int size, double matrix[4][4], double vectors[4][4]) {
    double turned[4][4] = {{1}, {0, 1}, {0, 0, 1}, {0, 0, 0, 1}};
    for (int step = 0; step < 20 * size * size; step++) {
        int p = step / size % size, q = step % size;
        if (p >= q || matrix[p][q] == 0) continue;
        double ratio = (matrix[q][q] - matrix[p][p]) / (2 * matrix[p][q]);
        double tangent = (ratio < 0 ? -1 : 1) / (__builtin_fabs(ratio) + __builtin_sqrt(ratio * ratio + 1));
        double cosine = 1 / __builtin_sqrt(tangent * tangent + 1), sine = tangent * cosine, first;
#define ROTATE(a, b) (first = a, a = cosine * first - sine * b, b = sine * first + cosine * b)
        for (int k = 0; k < size; k++) ROTATE(matrix[k][p], matrix[k][q]), ROTATE(turned[k][p], turned[k][q]);
        for (int k = 0; k < size; k++) ROTATE(matrix[p][k], matrix[q][k]);
    }
    keyed order[4];
    for (int column = 0; column < size; column++) order[column] = (keyed){matrix[column][column], column};
    sort(order, size);
    for (int at = 0; at < size * size; at++) vectors[at / size][at % size] = turned[at / size][order[at % size].index];
}

static void svd_frame(const float (*places)[3], const float *distances, int32_t count, double axes[3][3]) {
    double gram[4][4] = {0}, basis[4][4], spatial[4][3];
    for (int32_t at = 0; at < count; at++) {
        double row[4] = {places[at][0], places[at][1], places[at][2], distances[at]};
        for (int cell = 0; cell < 16; cell++) gram[cell / 4][cell % 4] += row[cell / 4] * row[cell % 4];
    }
    eigenvectors(4, gram, basis);
    int dropped = 3;
    for (int column = 2; column >= 0; column--)
        if (__builtin_fabs(basis[3][column]) > __builtin_fabs(basis[3][dropped])) dropped = column;
    for (int column = 3, kept = 0; column >= 0; column--) {
        if (column == dropped) continue;
        for (int row = 0; row < 4; row++)
            spatial[row][kept] = basis[3][column] < 0 ? -basis[row][column] : basis[row][column];
        kept++;
    }
    /* With M the first three rows and v the last, M'M = I - vv' and 1 - |v|^2 = c^2, where c is the dropped column's
     * last entry. So the orthogonal matrix nearest M, M (M'M)^(-1/2), is M + (Mv)v' / (c (1 + c)). */
    double c = __builtin_fabs(basis[3][dropped]), *v = spatial[3];
    for (int row = 0; row < 3; row++) {
        double along = spatial[row][0] * v[0] + spatial[row][1] * v[1] + spatial[row][2] * v[2];
        for (int column = 0; column < 3; column++)
            axes[row][column] = spatial[row][column] + along * v[column] / (c * (1 + c));
    }
}

static void moment_frame(const float (*places)[3], const float *distances, int32_t count, double axes[3][3]) {
    double mean = 0, second[4][4] = {0}, basis[4][4];
    for (int32_t at = 0; at < count; at++) mean += (double)distances[at] / count;
    for (int32_t at = 0; at < count; at++)
        for (int cell = 0; cell < 9; cell++)
            second[cell / 3][cell % 3] += (double)places[at][cell / 3] * places[at][cell % 3] * (distances[at] - mean);
    eigenvectors(3, second, basis);
    for (int column = 0; column < 3; column++) {
        double third = 0;
        for (int32_t at = 0; at < count; at++) {
            double along = 0;
            for (int row = 0; row < 3; row++) along += places[at][row] * basis[row][column];
            third += (distances[at] - mean) * along * along * along;
        }
        for (int row = 0; row < 3; row++) axes[row][column] = third < 0 ? -basis[row][column] : basis[row][column];
    }
}
