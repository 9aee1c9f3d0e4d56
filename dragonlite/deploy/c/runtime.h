#if defined(DRAGONLITE_RUNTIME) && DRAGONLITE_RUNTIME != 1
#error "these nets were compiled by different versions of DragonLite: compile them with one"
#endif
#ifndef DRAGONLITE_RUNTIME
#define DRAGONLITE_RUNTIME 1

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef enum {
    DL_OK = 0,
    DL_BAD_ARGUMENT,    /* a null pointer, or a number out of range */
    DL_NO_MEMORY,       /* or the system gives no more threads */
    DL_BAD_PROCESSOR,   /* it lacks instructions that the object uses */
    DL_BAD_OBJECT,      /* the object is not of this header's version */
    DL_NO_FILE,         /* the weights cannot be opened */
    DL_BAD_WEIGHTS,     /* they are damaged, or not this object's own */
    DL_BAD_SHAPE,       /* the net cannot take inputs of these shapes */
    DL_BAD_INDEX        /* an input holds a label or an index that is out of range */
} dl_status;

typedef enum { DL_FLOAT32, DL_FLOAT64, DL_INT32, DL_INT64, DL_UINT8, DL_UINT32, DL_BOOL } dl_type;

enum { DL_MOST_AXES = 32 };

/* An input or an output, in row-major order. The context owns it. */
typedef struct {
    const char *name;
    dl_type type;
    int rank;
    int64_t shape[DL_MOST_AXES];
    size_t count, bytes;
    void *data;
} dl_tensor;

/* A net with its weights. Any number of threads may share one. */
typedef struct dl_model dl_model;
/* The memory and the threads that run a model. It serves one thread at a time, and no forked child. */
typedef struct dl_context dl_context;

/* Frees a model, after all its contexts. NULL is allowed. */
static inline void dl_unload(dl_model *model);
/* `threads` counts the caller; 0 is one for each core. The inputs start with the compiled shapes. */
static inline dl_status dl_create(const dl_model *model, int threads, dl_context **context);
static inline void dl_destroy(dl_context *context);
/* Resizes an input. Its data may move, and is to be filled afresh. */
static inline dl_status dl_set_shape(dl_context *context, int input, int rank, const int64_t *shape);
/* NULL if there is none with this number. Write an input's data before a run. */
static inline const dl_tensor *dl_input(const dl_context *context, int number);
/* Its shape and its data hold from a run that succeeds until the next one starts. */
static inline const dl_tensor *dl_output(const dl_context *context, int number);
/* After a failure the context can still be used. */
static inline dl_status dl_run(dl_context *context);
/* What went wrong in the context's last failure, with the layer and the sizes. */
static inline const char *dl_message(const dl_context *context);
static inline const char *dl_status_text(dl_status status);

/* All that follows is private. */

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>
typedef HANDLE dl_thread;
typedef SRWLOCK dl_mutex;
typedef CONDITION_VARIABLE dl_condition;
#define DL_THREAD_RESULT DWORD WINAPI
#define DL_YIELD SwitchToThread
#define DL_PREPARE(mutex, condition) (InitializeSRWLock(mutex), InitializeConditionVariable(condition))
#define DL_DISPOSE(mutex, condition) ((void)0)
#define DL_LOCK AcquireSRWLockExclusive
#define DL_UNLOCK ReleaseSRWLockExclusive
#define DL_WAIT(condition, mutex) SleepConditionVariableSRW(condition, mutex, INFINITE, 0)
#define DL_WAKE WakeAllConditionVariable
#define DL_START(thread, main, argument) (*(thread) = CreateThread(NULL, 0, main, argument, 0, NULL))
#define DL_JOIN(thread) (WaitForSingleObject(thread, INFINITE), CloseHandle(thread))
#else
#include <pthread.h>
#include <sched.h>
#include <unistd.h>
typedef pthread_t dl_thread;
typedef pthread_mutex_t dl_mutex;
typedef pthread_cond_t dl_condition;
#define DL_THREAD_RESULT void *
#define DL_YIELD sched_yield
#define DL_PREPARE(mutex, condition) (pthread_mutex_init(mutex, NULL), pthread_cond_init(condition, NULL))
#define DL_DISPOSE(mutex, condition) (pthread_mutex_destroy(mutex), pthread_cond_destroy(condition))
#define DL_LOCK pthread_mutex_lock
#define DL_UNLOCK pthread_mutex_unlock
#define DL_WAIT pthread_cond_wait
#define DL_WAKE pthread_cond_broadcast
#define DL_START(thread, main, argument) (!pthread_create(thread, NULL, main, argument))
#define DL_JOIN(thread) pthread_join(thread, NULL)
#endif

#if defined(_MSC_VER) && defined(_M_X64)
#include <intrin.h>
#elif defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

/* The object's one symbol. Its words hold records, which refer to each other by their places, and
 * to texts by theirs. A list is a count and then so many records. Sizes are held in registers.
 *
 *   tensor       name, type, bytes of an element, list of its first sizes
 *   instruction  code, two operands. Its result goes to the register with its own number
 *   message      text, list of the registers whose values replace its \1 characters
 *   stage        how many instructions have run before it does, whether it is a search, its record
 *   search       the tensor that is a mask, the tensor for the places of its true elements
 *   program      list of (tensor, list of its sizes), bytes of temporaries, bytes of scratch for a
 *                thread, list of stretches, list of (tensor with the worst bad index, message)
 *   stretch      how often it repeats, list of launches
 *   launch       kernel, tasks, list of arguments
 *   argument     what it is relative to, its offset, what each repeat adds to that
 */
typedef struct {
    const int64_t *words;
    const char *texts;
    void (*const *kernels)(void);
    void (*run)(int64_t *pool, const int64_t *launches, int64_t count, char *scratch, int64_t stride);
    void (*serve)(int64_t *pool, int64_t number, int64_t patience);
} dl_image;

/* The image's first words. */
enum {
    DL_AT_VERSION, DL_AT_CPUID, DL_AT_WEIGHTS_SIZE = DL_AT_CPUID + 6, DL_AT_CHECKSUM, DL_AT_INPUTS,
    DL_AT_OUTPUTS, DL_AT_TENSORS, DL_AT_INSTRUCTIONS, DL_AT_STAGES
};
enum {
    DL_CONSTANT, DL_SIZE, DL_ADD, DL_MULTIPLY, DL_DIVIDE, DL_MINIMUM, DL_MAXIMUM, DL_REQUIRE_ZERO,
    DL_REQUIRE_NOT_NEGATIVE
};
enum { DL_IN_NOTHING = -1, DL_IN_ARENA = -2, DL_IN_WEIGHTS = -3 };
/* The pool's state, in words, and the idle turns before a worker sleeps: about a millisecond. */
enum { DL_POOL_HEADER = 32, DL_POOL_SHARE = 16, DL_POOL_THREADS = 19, DL_POOL_YIELD = 21, DL_PATIENCE = 40000 };
enum { DL_ALIGNMENT = 64, DL_MOST_THREADS = 1024, DL_WEIGHTS_VERSION = 1 };
#define DL_LARGEST 4e18 /* sizes stay below this, so that a sum of two cannot overflow */

typedef struct {
    void *allocated;
    char *start;
    size_t room;
} dl_block;

struct dl_model {
    const dl_image *image;
    dl_block weights;
};

typedef struct {
    dl_context *context;
    int number;
    dl_thread thread;
} dl_worker;

typedef struct {
    dl_block table;
    int64_t launches;
    /* The context's `moves` when the table was filled, or 0 if it is not. */
    int64_t filled;
    int is_shared;
} dl_stage;

struct dl_context {
    const dl_model *model;
    const int64_t *words;
    dl_tensor *tensors;
    dl_block *blocks, arena, pool;
    dl_stage *stages;
    /* The instructions before `evaluated` have their results. `moves` rises when memory moves. */
    int64_t *registers, evaluated, moves;
    dl_worker *workers;
    int threads, started, quitting;
    uint64_t runs;
    dl_mutex mutex;
    dl_condition condition;
    char message[512];
};

static inline const char *dl_status_text(dl_status status) {
    switch (status) {
    case DL_OK: return "no error";
    case DL_BAD_ARGUMENT: return "an argument is null or out of range";
    case DL_NO_MEMORY: return "there is not enough memory; use a smaller batch or smaller images";
    case DL_BAD_PROCESSOR: return "this processor lacks instructions that the net uses; compile it for a lower --target";
    case DL_BAD_OBJECT: return "the object and the header are of different versions; compile the net again";
    case DL_NO_FILE: return "the weights file cannot be opened";
    case DL_BAD_WEIGHTS: return "the weights are damaged, or are not those that were written with this object";
    case DL_BAD_SHAPE: return "the net cannot take inputs of these shapes";
    case DL_BAD_INDEX: return "an index in the inputs is out of range";
    }
    return "an unknown error";
}

static inline const char *dl_message(const dl_context *context) {
    return context ? context->message : dl_status_text(DL_BAD_ARGUMENT);
}

static inline dl_status dl_fail(dl_context *context, dl_status status) {
    snprintf(context->message, sizeof context->message, "%s", dl_status_text(status));
    return status;
}

static inline dl_status dl_fail_with(dl_context *context, dl_status status, int64_t message) {
    const int64_t *record = context->words + message;
    const char *text = context->model->image->texts + record[0];
    char *end = context->message, *last = end + sizeof context->message - 24;
    int64_t used = 0;
    for (; *text && end < last; text++) {
        if (*text != '\1' || used == record[1]) *end++ = *text;
        else end += snprintf(end, 24, "%lld", (long long)context->registers[record[2 + used++]]);
    }
    *end = '\0';
    return status;
}

/* Makes room for so many bytes. A block that has to grow holds zeros; one that cannot stays as it is. */
static inline int dl_reserve(dl_block *block, double bytes) {
    void *allocated;
    if (block->start && bytes <= (double)block->room) return 1;
    if (bytes > DL_LARGEST || !(allocated = calloc((size_t)bytes + 2 * DL_ALIGNMENT, 1))) return 0;
    free(block->allocated);
    block->allocated = allocated;
    block->start = (char *)allocated + (DL_ALIGNMENT - (uintptr_t)allocated % DL_ALIGNMENT);
    block->room = (size_t)bytes;
    return 1;
}

static inline int dl_grow(dl_context *context, dl_block *block, double bytes) {
    const char *before = block->start;
    if (!dl_reserve(block, bytes)) return 0;
    context->moves += block->start != before;
    return 1;
}

static inline int dl_processor_has(const int64_t *masks) {
    uint32_t has[6] = {0, 0, 0, 0, 0, 0};
    int word;
#if defined(_MSC_VER) && defined(_M_X64)
    int found[4];
    __cpuid(found, 0);
    if (found[0] >= 7) {
        __cpuidex(found, 7, 0), has[1] = (uint32_t)found[1], has[2] = (uint32_t)found[2];
        __cpuidex(found, 7, 1), has[3] = (uint32_t)found[0];
    }
    __cpuid(found, 1), has[0] = (uint32_t)found[2];
    __cpuid(found, (int)0x80000001u), has[4] = (uint32_t)found[2];
    if (has[0] >> 27 & 1) has[5] = (uint32_t)_xgetbv(0);
#elif defined(__x86_64__)
    unsigned a, b, c, d;
    if (__get_cpuid(1, &a, &b, &c, &d)) has[0] = c;
    if (__get_cpuid_count(7, 0, &a, &b, &c, &d)) has[1] = b, has[2] = c;
    if (__get_cpuid_count(7, 1, &a, &b, &c, &d)) has[3] = a;
    if (__get_cpuid(0x80000001u, &a, &b, &c, &d)) has[4] = c;
    if (has[0] >> 27 & 1) __asm__ __volatile__("xgetbv" : "=a"(has[5]), "=d"(d) : "c"(0));
#ifdef __APPLE__
    has[5] |= 0xe0; /* macOS saves the AVX-512 registers only from their first use */
#endif
#elif defined(__aarch64__) && defined(__linux__) /* on Arm, bit 0 is for dotprod and bit 1 for bf16 */
    has[0] = (uint32_t)((getauxval(AT_HWCAP) >> 20 & 1) | (getauxval(AT_HWCAP2) >> 14 & 1) << 1);
#elif defined(__aarch64__) && defined(__APPLE__)
    int bf16 = 0;
    size_t size = sizeof bf16;
    sysctlbyname("hw.optional.arm.FEAT_BF16", &bf16, &size, NULL, 0);
    has[0] = bf16 ? 3 : 1;
#elif defined(_WIN32)
    has[0] = (IsProcessorFeaturePresent(43) ? 1 : 0) | (IsProcessorFeaturePresent(68) ? 2 : 0);
#endif
    for (word = 0; word < 6; word++)
        if ((uint32_t)masks[word] & ~has[word]) return 0;
    return 1;
}

static inline dl_status dl_read_weights(dl_model *model, FILE *file) {
    const int64_t *words = model->image->words;
    const size_t bytes = (size_t)words[DL_AT_WEIGHTS_SIZE];
    const uint64_t *content;
    uint64_t sum = 0, place;
    int64_t header[8];
    if (fread(header, sizeof header, 1, file) != 1 || memcmp(header, "DragonLite wghts", 16) ||
        header[2] != DL_WEIGHTS_VERSION || memcmp(header + 3, words + DL_AT_WEIGHTS_SIZE, 16))
        return DL_BAD_WEIGHTS;
    if (!dl_reserve(&model->weights, (double)bytes)) return DL_NO_MEMORY;
    if (fread(model->weights.start, 1, bytes, file) != bytes || fgetc(file) != EOF) return DL_BAD_WEIGHTS;
    content = (const uint64_t *)(const void *)model->weights.start;
    for (place = 0; place < bytes / 8; place++) sum += (content[place] ^ content[place] >> 29) * (2 * place + 1);
    return sum == (uint64_t)words[DL_AT_CHECKSUM] ? DL_OK : DL_BAD_WEIGHTS;
}

static inline void dl_unload(dl_model *model) {
    if (model) free(model->weights.allocated);
    free(model);
}

static inline dl_status dl_load(const dl_image *image, const char *path, dl_model **result) {
    dl_status status = DL_NO_MEMORY;
    dl_model *model;
    FILE *file;
    if (result) *result = NULL;
    if (!path || !result) return DL_BAD_ARGUMENT;
    if (image->words[DL_AT_VERSION] != DRAGONLITE_RUNTIME) return DL_BAD_OBJECT;
    if (!dl_processor_has(image->words + DL_AT_CPUID)) return DL_BAD_PROCESSOR;
    if (!(file = fopen(path, "rb"))) return DL_NO_FILE;
    if ((model = (dl_model *)calloc(1, sizeof *model)) != NULL) {
        model->image = image;
        status = dl_read_weights(model, file);
    }
    fclose(file);
    if (status) dl_unload(model);
    else *result = model;
    return status;
}

static inline const int64_t *dl_list(const dl_context *context, int at) {
    return context->words + context->words[at];
}

static inline int64_t *dl_pool(const dl_context *context) {
    return (int64_t *)(void *)context->pool.start;
}

/* A worker spins during a run and a little longer, and then sleeps until the next. */
static inline DL_THREAD_RESULT dl_work(void *argument) {
    const dl_worker *worker = (const dl_worker *)argument;
    dl_context *context = worker->context;
    uint64_t seen = 0;
    for (;;) {
        int quitting;
        DL_LOCK(&context->mutex);
        while (!(quitting = context->quitting) && seen == context->runs) DL_WAIT(&context->condition, &context->mutex);
        seen = context->runs;
        DL_UNLOCK(&context->mutex);
        if (quitting) return 0;
        context->model->image->serve(dl_pool(context), worker->number, DL_PATIENCE);
    }
}

static inline void dl_wake(dl_context *context, int quitting) {
    DL_LOCK(&context->mutex);
    context->runs++;
    context->quitting = quitting;
    DL_WAKE(&context->condition);
    DL_UNLOCK(&context->mutex);
}

static inline int dl_cores(void) {
#if defined(_WIN32)
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    return (int)system.dwNumberOfProcessors;
#else
#ifdef CPU_COUNT
    cpu_set_t allowed;
    if (!sched_getaffinity(0, sizeof allowed, &allowed)) return CPU_COUNT(&allowed);
#endif
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
#endif
}

static inline dl_status dl_resize(dl_context *context, int64_t number, const int64_t *shape) {
    dl_tensor *tensor = context->tensors + number;
    const int64_t width = dl_list(context, DL_AT_TENSORS)[1 + 4 * number + 2];
    double count = 1;
    int axis;
    for (axis = 0; axis < tensor->rank; axis++) {
        if (shape[axis] < 0 || shape[axis] > INT32_MAX) return dl_fail(context, DL_BAD_SHAPE);
        count *= (double)shape[axis];
    }
    if (!dl_grow(context, context->blocks + number, count * (double)width)) return dl_fail(context, DL_NO_MEMORY);
    for (axis = 0; axis < tensor->rank; axis++) tensor->shape[axis] = shape[axis];
    tensor->count = (size_t)count;
    tensor->bytes = tensor->count * (size_t)width;
    tensor->data = context->blocks[number].start;
    return DL_OK;
}

static inline void dl_destroy(dl_context *context) {
    int64_t number;
    if (!context) return;
    dl_wake(context, 1);
    for (number = 0; number < context->started; number++) DL_JOIN(context->workers[number].thread);
    DL_DISPOSE(&context->mutex, &context->condition);
    for (number = 0; context->blocks && number < *dl_list(context, DL_AT_TENSORS); number++)
        free(context->blocks[number].allocated);
    for (number = 0; context->stages && number < *dl_list(context, DL_AT_STAGES); number++)
        free(context->stages[number].table.allocated);
    free(context->arena.allocated), free(context->pool.allocated), free(context->workers);
    free(context->tensors), free(context->blocks), free(context->stages), free(context->registers);
    free(context);
}

static inline dl_status dl_set_up(dl_context *context) {
    const int64_t *tensors = dl_list(context, DL_AT_TENSORS);
    int64_t number;
    context->tensors = (dl_tensor *)calloc((size_t)*tensors, sizeof(dl_tensor));
    context->blocks = (dl_block *)calloc((size_t)*tensors, sizeof(dl_block));
    context->stages = (dl_stage *)calloc((size_t)*dl_list(context, DL_AT_STAGES), sizeof(dl_stage));
    context->registers = (int64_t *)calloc((size_t)*dl_list(context, DL_AT_INSTRUCTIONS), sizeof(int64_t));
    context->workers = (dl_worker *)calloc((size_t)context->threads, sizeof(dl_worker));
    if (!context->tensors || !context->blocks || !context->stages || !context->registers || !context->workers ||
        !dl_reserve(&context->pool, 8.0 * (DL_POOL_HEADER + context->threads * DL_POOL_SHARE)))
        return DL_NO_MEMORY;
    for (number = 0; number < *tensors; number++) {
        const int64_t *record = tensors + 1 + 4 * number, *shape = context->words + record[3];
        context->tensors[number].name = context->model->image->texts + record[0];
        context->tensors[number].type = (dl_type)record[1];
        context->tensors[number].rank = (int)*shape;
        if (number < context->words[DL_AT_INPUTS] && dl_resize(context, number, shape + 1)) return DL_NO_MEMORY;
    }
    dl_pool(context)[DL_POOL_THREADS] = context->threads;
    dl_pool(context)[DL_POOL_YIELD] = (int64_t)(intptr_t)DL_YIELD;
    for (; context->started < context->threads - 1; context->started++) {
        dl_worker *worker = context->workers + context->started;
        worker->context = context;
        worker->number = context->started + 1;
        if (!DL_START(&worker->thread, dl_work, worker)) return DL_NO_MEMORY;
    }
    return DL_OK;
}

static inline dl_status dl_create(const dl_model *model, int threads, dl_context **result) {
    dl_context *context;
    dl_status status;
    if (result) *result = NULL;
    if (!model || !result || threads < 0 || threads > DL_MOST_THREADS) return DL_BAD_ARGUMENT;
    if (!(context = (dl_context *)calloc(1, sizeof *context))) return DL_NO_MEMORY;
    context->model = model;
    context->words = model->image->words;
    context->moves = 1;
    threads = threads ? threads : dl_cores();
    context->threads = threads < 1 ? 1 : threads;
    DL_PREPARE(&context->mutex, &context->condition);
    if ((status = dl_set_up(context)) != DL_OK) dl_destroy(context);
    else *result = context;
    return status;
}

static inline const dl_tensor *dl_input(const dl_context *context, int number) {
    return context && number >= 0 && number < context->words[DL_AT_INPUTS] ? context->tensors + number : NULL;
}

static inline const dl_tensor *dl_output(const dl_context *context, int number) {
    if (!context || number < 0 || number >= context->words[DL_AT_OUTPUTS]) return NULL;
    return context->tensors + context->words[DL_AT_INPUTS] + number;
}

static inline dl_status dl_set_shape(dl_context *context, int input, int rank, const int64_t *shape) {
    const dl_tensor *tensor = dl_input(context, input);
    if (!context) return DL_BAD_ARGUMENT;
    if (!tensor || (rank && !shape)) return dl_fail(context, DL_BAD_ARGUMENT);
    if (rank != tensor->rank) {
        snprintf(context->message, sizeof context->message, "input %d has %d axes, not %d", input, tensor->rank, rank);
        return DL_BAD_SHAPE;
    }
    if (rank && memcmp(shape, tensor->shape, sizeof *shape * (size_t)rank)) context->evaluated = 0;
    return dl_resize(context, input, shape);
}

/* Works out the sizes, and checks their requirements, up to the instruction `stop`. */
static inline dl_status dl_evaluate(dl_context *context, int64_t stop) {
    int64_t *registers = context->registers;
    for (; context->evaluated < stop; context->evaluated++) {
        const int64_t *instruction = dl_list(context, DL_AT_INSTRUCTIONS) + 1 + 3 * context->evaluated;
        const int64_t code = instruction[0];
        const int64_t a = code >= DL_ADD ? registers[instruction[1]] : instruction[1];
        const int64_t b = code >= DL_ADD && code <= DL_MAXIMUM ? registers[instruction[2]] : instruction[2];
        const double exact = code == DL_MULTIPLY ? (double)a * (double)b : code == DL_ADD ? (double)(a + b) : 0;
        int64_t result = a;
        if (exact > DL_LARGEST || exact < -DL_LARGEST) return dl_fail(context, DL_NO_MEMORY);
        switch (code) {
        case DL_SIZE: result = context->tensors[a].shape[b]; break;
        case DL_ADD: result = a + b; break;
        case DL_MULTIPLY: result = a * b; break;
        case DL_DIVIDE: result = b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; break; /* rounding down */
        case DL_MINIMUM: result = a < b ? a : b; break;
        case DL_MAXIMUM: result = a > b ? a : b; break;
        case DL_REQUIRE_ZERO:
        case DL_REQUIRE_NOT_NEGATIVE:
            if (a < 0 || (a && code == DL_REQUIRE_ZERO)) return dl_fail_with(context, DL_BAD_SHAPE, b);
            break;
        default: break;
        }
        registers[context->evaluated] = result;
    }
    return DL_OK;
}

static inline int64_t dl_argument(const dl_context *context, const int64_t *record, int64_t repeat) {
    const char *base = record[0] == DL_IN_NOTHING   ? NULL
                       : record[0] == DL_IN_ARENA   ? context->arena.start
                       : record[0] == DL_IN_WEIGHTS ? context->model->weights.start
                                                    : context->blocks[record[0]].start;
    return (int64_t)(intptr_t)base + context->registers[record[1]] + repeat * context->registers[record[2]];
}

/* The table has three words for each launch (its kernel, its arguments, its tasks), and then the arguments. */
static inline int dl_fill_table(dl_context *context, dl_stage *stage, const int64_t *stretches) {
    const int64_t *words = context->words, *registers = context->registers;
    int64_t stretch, repeat, launch, argument, *head, *passed;
    double launches = 0, arguments = 0;
    for (stretch = 0; stretch < *stretches; stretch++) {
        const int64_t repeats = registers[stretches[1 + 2 * stretch]], *list = words + stretches[2 + 2 * stretch];
        launches += (double)repeats * (double)*list;
        for (launch = 0; launch < *list; launch++) arguments += (double)repeats * (double)words[list[3 + 3 * launch]];
    }
    if (!dl_reserve(&stage->table, 8 * (3 * launches + arguments))) return 0;
    stage->launches = (int64_t)launches;
    stage->is_shared = 0;
    head = (int64_t *)(void *)stage->table.start;
    passed = head + 3 * stage->launches;
    for (stretch = 0; stretch < *stretches; stretch++) {
        const int64_t *list = words + stretches[2 + 2 * stretch];
        for (repeat = 0; repeat < registers[stretches[1 + 2 * stretch]]; repeat++)
            for (launch = 0; launch < *list; launch++) {
                const int64_t *record = list + 1 + 3 * launch, *given = words + record[2];
                *head++ = (int64_t)(intptr_t)context->model->image->kernels[record[0]];
                *head++ = (int64_t)(intptr_t)passed;
                *head++ = registers[record[1]];
                stage->is_shared |= registers[record[1]] > 1;
                for (argument = 0; argument < *given; argument++)
                    *passed++ = dl_argument(context, given + 1 + 3 * argument, repeat);
            }
    }
    stage->filled = context->moves;
    return 1;
}

static inline dl_status dl_run_program(dl_context *context, dl_stage *stage, const int64_t *record) {
    const int64_t *words = context->words, *outputs = words + record[0], *checks = words + record[4];
    const int64_t temporaries = context->registers[record[1]], stride = context->registers[record[2]];
    int64_t number, axis, shape[DL_MOST_AXES];
    if (stage->filled != context->moves) {
        for (number = 0; number < *outputs; number++) {
            const int64_t *sizes = words + outputs[2 + 2 * number];
            dl_status status;
            for (axis = 0; axis < *sizes; axis++) shape[axis] = context->registers[sizes[1 + axis]];
            if ((status = dl_resize(context, outputs[1 + 2 * number], shape)) != DL_OK) return status;
        }
        if (!dl_grow(context, &context->arena, (double)temporaries + (double)stride * context->threads) ||
            !dl_fill_table(context, stage, words + record[3]))
            return dl_fail(context, DL_NO_MEMORY);
    }
    if (stage->is_shared && context->started) dl_wake(context, 0);
    context->model->image->run(dl_pool(context), (const int64_t *)(const void *)stage->table.start, stage->launches,
                               context->arena.start + temporaries, stride);
    for (number = 0; number < *checks; number++) {
        const uint32_t minus_infinity = 0xff800000u; /* as bits, which -ffast-math leaves alone */
        if (memcmp(context->tensors[checks[1 + 2 * number]].data, &minus_infinity, 4))
            return dl_fail_with(context, DL_BAD_INDEX, checks[2 + 2 * number]);
    }
    return DL_OK;
}

/* Later sizes depend on how many it finds, so the instructions from `stop` on may have to run again. */
static inline dl_status dl_search(dl_context *context, const int64_t *record, int64_t stop) {
    const dl_tensor *mask = context->tensors + record[0], *places = context->tensors + record[1];
    const char *first = (const char *)mask->data, *end = first + mask->count, *at;
    const int64_t before = places->shape[0];
    int64_t count = 0, *place;
    dl_status status;
    for (at = first; (at = (const char *)memchr(at, 1, (size_t)(end - at))) != NULL; at++) count++;
    if ((status = dl_resize(context, record[1], &count)) != DL_OK) return status;
    place = (int64_t *)places->data;
    for (at = first; (at = (const char *)memchr(at, 1, (size_t)(end - at))) != NULL; at++) *place++ = at - first;
    if (count != before) context->evaluated = stop;
    return DL_OK;
}

static inline dl_status dl_run(dl_context *context) {
    dl_status status = DL_OK;
    const int64_t *stages;
    int64_t number, later;
    if (!context) return DL_BAD_ARGUMENT;
    stages = dl_list(context, DL_AT_STAGES);
    for (number = 0; number < *stages && !status; number++) {
        const int64_t *stage = stages + 1 + 3 * number, *record = context->words + stage[2];
        if (context->evaluated < stage[0]) {
            for (later = number; later < *stages; later++) context->stages[later].filled = 0;
            if ((status = dl_evaluate(context, stage[0])) != DL_OK) break;
        }
        status = stage[1] ? dl_search(context, record, stage[0]) : dl_run_program(context, context->stages + number, record);
    }
    return status;
}

#endif
