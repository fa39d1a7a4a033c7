/* The runner's command line. */
#pragma once

#include "poem_model.h"
#include "text.h"

static const char USAGE[] =
    "usage: poem-run run CLOUD... [--json] [--category NAME] [--up AXIS] [--columns N] [--threads N]\n"
    "       poem-run verify [--json] [--threads N]\n"
    "       poem-run bench [CLOUDS.npy] [--json] [--points N] [--runs N] [--profile] [--threads N]\n"
    "       poem-run network CLOUDS.npy [--category NAME] [--trace] [--threads N] > OUTPUT\n"
    "\n"
    "run      label each cloud: a .npy file, or a .bin of float32 with 4 or --columns numbers a point\n"
    "verify   check this machine against the stored answer\n"
    "bench    time the network on generated clouds, or on those given\n"
    "network  run the network with no preprocessing, and write its output as raw float32\n";

typedef struct {
    const char *command, *category, *up;
    const char **files;
    int32_t file_count, threads, points, runs, columns;
    bool json, profile, trace;
} options;

/* If the argument is the option `name`, take its value, from after an equals sign or from the next argument. */
static bool text_option(const char ***argument, const char *name, const char **value) {
    const char *rest = **argument;
    for (const char *letter = name; *letter; letter++)
        if (*rest++ != *letter) return false;
    if (*rest && *rest != '=') return false;
    if (!(*value = *rest ? rest + 1 : *++*argument)) FAIL("%s needs a value", name);
    return true;
}

static bool count_option(const char ***argument, const char *name, int32_t limit, int32_t *count) {
    const char *value, *end;
    if (!text_option(argument, name, &value)) return false;
    end = value, *count = read_number(&end);
    if (*end || *count < 1 || *count > limit) FAIL("%s must be from 1 to %d, not %s", name, limit, value);
    return true;
}

/* File names are gathered in place, at the front of `arguments`. */
static options parse_options(const char **arguments) {
    options given = {.files = arguments, .threads = 1};
    for (const char **at = arguments; *at; at++) {
        if (text_option(&at, "--category", &given.category) || text_option(&at, "--up", &given.up) ||
            count_option(&at, "--threads", POEM_MODEL_MAX_THREADS, &given.threads) ||
            count_option(&at, "--points", POEM_MODEL_MAX_POINTS, &given.points) ||
            count_option(&at, "--runs", 1000000, &given.runs) || count_option(&at, "--columns", 64, &given.columns))
            continue;
        if (same_text(*at, "--help") || same_text(*at, "-h")) put_text(USAGE), finish(0);
        else if (same_text(*at, "--json")) given.json = true;
        else if (same_text(*at, "--profile")) given.profile = true;
        else if (same_text(*at, "--trace")) given.trace = true;
        else if (**at == '-') FAIL("unknown option %s; see --help", *at);
        else if (!given.command) given.command = *at;
        else given.files[given.file_count++] = *at;
    }
    return given;
}

static int32_t category_of(const options *given) {
    const char *text = given->category;
    if (!POEM_MODEL_TAKES_CATEGORY && !POEM_MODEL_CATEGORIES) {
        if (text) FAIL("this model takes no category");
        return 0;
    }
    if (!text && POEM_MODEL_CATEGORIES == 1) return 0;
    if (!text) FAIL("this model needs the object's category; give --category");
    for (int32_t index = 0; poem_model_category(index); index++)
        if (same_letters(text, poem_model_category(index))) return index;
    int32_t index = read_number(&text);
    if (*text || index < 0 || (POEM_MODEL_CATEGORIES > 0 && index >= POEM_MODEL_CATEGORIES))
        FAIL("unknown category %s", given->category);
    return index;
}

static void require(int status) {
    if (status) FAIL("%s", poem_model_error(status));
}

static poem_model_context *open_context(int32_t max_points, int32_t threads) {
    poem_model_context *context;
    require(poem_model_open(&context, max_points, threads, NULL, 0));
    return context;
}
