/* What the library's functions share. `kernels.h` is written by the export, from the kernels' own definitions.

A function goes through its launches twice. The first time only finds the workspace that they need, so that all errors
come before any write. */
#include "hotloop.h"
#include "kernels.h"

#define TRY(expression)                    \
  do {                                     \
    hotloop_status failure = (expression); \
    if (failure) return failure;           \
  } while (0)
#define COUNT(...) (sizeof(__VA_ARGS__) / sizeof(*(__VA_ARGS__)))
#define WORD(pointer) ((int64_t)(intptr_t)(pointer))

typedef struct {
  const hotloop_context *context; /* NULL the first time */
  int64_t threads;
  size_t taken, needed; /* bytes of the workspace: for temporary arrays, and in all */
} Call;

typedef struct {
  const void *start;
  double count; /* of elements; a product of sizes that cannot overflow */
  int64_t itemsize;
  enum { READ = 0, WRITTEN = 1, OPTIONAL = 2 } use;
} Array;

typedef hotloop_status (*Body)(Call *call, const void *arguments);

static inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
static inline int64_t clip(int64_t a, int64_t low, int64_t high) { return a < low ? low : a > high ? high : a; }

/* The routines of a dtype, or NULL. */
const Routines *routines_of(int64_t dtype);

int64_t bits_of(double value);

/* Memory that lasts until the function returns. The first time, it is a pointer that must not be followed. */
void *temporary(Call *call, size_t bytes);

void launch_words(Call *call, Code kernel, const runtime_launcher_Schedule *schedule, const int64_t *words, int count);
#define LAUNCH(call, kernel, schedule, ...) \
  launch_words(call, kernel, schedule, (const int64_t[]){__VA_ARGS__}, COUNT((const int64_t[]){__VA_ARGS__}))

/* Sets *bytes to what the body needs. */
hotloop_status measure(Body body, const void *arguments, int64_t threads, size_t *bytes);

/* Checks the context and the arrays, and runs the body. */
hotloop_status run_arrays(const hotloop_context *context, Body body, const void *arguments, const Array *arrays, int count);
#define RUN(context, body, arguments, ...) \
  run_arrays(context, body, arguments, (const Array[]){__VA_ARGS__}, COUNT((const Array[]){__VA_ARGS__}))
