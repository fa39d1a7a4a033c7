/* Label a cloud given as lines of "x y z" on standard input.
 *
 *     poem compile poemnet-scans -o model.poem --standalone model
 *     cc examples/classify.c -I model model/libpoem_model.a -pthread -o classify
 *     ./classify < scan.xyz
 */
#include <stdio.h>

#include "poem_model.h"

enum { CAPACITY = 1000000 };

int main(void) {
    static double points[CAPACITY][3];
    poem_model_cloud cloud = {.points = points, .doubles = 1};
    double *next = points[0];
    while (cloud.count < CAPACITY && scanf("%lf %lf %lf%*[^\n]", next, next + 1, next + 2) == 3)
        cloud.count++, next += 3;

    poem_model_context *context;
    int32_t label;
    int status = poem_model_open(&context, POEM_MODEL_POINTS, 2, NULL, 0);
    if (status == POEM_MODEL_OK) status = poem_model_predict(context, &cloud, 0, &label, NULL);
    int unknown = status == POEM_MODEL_OK && poem_model_last_result(context)->unknown;
    poem_model_close(context);
    if (status != POEM_MODEL_OK) {
        fprintf(stderr, "%s\n", poem_model_error(status));
        return 1;
    }
    puts(unknown ? "unknown" : poem_model_label(label));
    return 0;
}
