/* A net that DragonLite $version compiled for $target. Link with $name.o, -lm and -lpthread.
 *
 * Inputs:
$inputs
 * Outputs:
$outputs
 *
 * The functions whose names start with dl_ are described at the top of the runtime, which follows.
 * It is the same for all nets, so one program can include the headers of several.
 */
#ifndef DRAGONLITE_NET_${name}_H
#define DRAGONLITE_NET_${name}_H

$runtime
#ifdef __cplusplus
extern "C" {
#endif
extern const dl_image ${name}_image;
#ifdef __cplusplus
}
#endif

enum { ${NAME}_INPUTS = $input_count, ${NAME}_OUTPUTS = $output_count };

/* Checks the processor, and reads $name.weights from `path`. On failure, *model is NULL. */
static inline dl_status ${name}_load(const char *path, dl_model **model) {
    return dl_load(&${name}_image, path, model);
}

#endif
