/* Build:  cc example.c $name.o -lm -lpthread
 * Run:    ./a.out $name.weights [SHAPE...] < inputs > outputs
 *
 * It reads each input in turn as raw numbers, runs the net, and writes each output in turn. That
 * repeats until the input ends. A SHAPE such as 1x3x240x320 resizes the input at its position.
 */
#ifndef _GNU_SOURCE
#define _GNU_SOURCE /* so that the default number of threads follows taskset */
#endif
#include "$name.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

static int fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    return 1;
}

static int resize(dl_context *context, int input, const char *text) {
    int64_t shape[DL_MOST_AXES];
    int rank = 0;
    const char *rest = text;
    char *end;
    do {
        shape[rank++] = strtoll(rest, &end, 10);
        if (end == rest || (*end && *end != 'x')) return fail(text, "give a shape as 1x3x240x320");
        rest = end + 1;
    } while (*end && rank < DL_MOST_AXES);
    return dl_set_shape(context, input, rank, shape) ? fail(text, dl_message(context)) : 0;
}

static int serve(dl_context *context) {
    int number, next;
    size_t wanted;
    do {
        wanted = 0;
        for (number = 0; number < ${NAME}_INPUTS; number++) {
            const dl_tensor *input = dl_input(context, number);
            wanted += input->bytes;
            if (fread(input->data, 1, input->bytes, stdin) != input->bytes)
                return fail(input->name, "the standard input ends before this is full");
        }
        if (dl_run(context)) return fail("the net failed", dl_message(context));
        for (number = 0; number < ${NAME}_OUTPUTS; number++) {
            const dl_tensor *output = dl_output(context, number);
            if (fwrite(output->data, 1, output->bytes, stdout) != output->bytes || fflush(stdout))
                return fail(output->name, "this cannot be written");
        }
    } while (wanted && (next = getchar()) != EOF && ungetc(next, stdin) != EOF);
    return 0;
}

int main(int argc, char **argv) {
    dl_model *model;
    dl_context *context = NULL;
    dl_status status;
    int number, failed;

    if (argc < 2) return fail("usage", "example $name.weights [SHAPE...] < inputs > outputs");
#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
    _setmode(_fileno(stdout), _O_BINARY);
#endif
    status = ${name}_load(argv[1], &model);
    if (!status) status = dl_create(model, 0, &context);
    failed = status ? fail(argv[1], dl_status_text(status)) : 0;
    for (number = 2; number < argc && !failed; number++)
        failed = resize(context, number - 2, argv[number]);
    if (!failed) failed = serve(context);
    dl_destroy(context);
    dl_unload(model);
    return failed;
}
