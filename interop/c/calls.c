/* Checks, the workspace, and launches on the caller's threads. */
#include "calls.h"

#include <sched.h>
#include <string.h>

const char *hotloop_message(hotloop_status status) {
  static const char *const messages[] = {
      "no error",
      "a pointer that is needed is NULL",
      "a dtype, a choice or a number is out of range",
      "the sizes do not go together",
      "the sizes are too large",
      "an array is not aligned to its type",
      "a result or the workspace shares memory with another array",
      "an index is outside the table",
      "the workspace is too small",
  };
  return (size_t)status < COUNT(messages) ? messages[status] : "no such status";
}

const char *hotloop_cpu(void) { return CPU_NAME; }

const Routines *routines_of(int64_t dtype) {
  for (size_t i = 0; i < COUNT(ROUTINES); i++)
    if (ROUTINES[i]->itemsize == dtype) return ROUTINES[i];
  return NULL;
}

int64_t bits_of(double value) {
  int64_t word;
  memcpy(&word, &value, sizeof word);
  return word;
}

static size_t round_up(size_t a, size_t multiple) { return (a + multiple - 1) / multiple * multiple; }

/* The workspace beyond what is taken. */
static void *room(Call *call, size_t bytes) {
  size_t end = LINE_BYTES + call->taken + bytes;
  if (end > call->needed) call->needed = end;
  return call->context ? (void *)(round_up((uintptr_t)call->context->workspace, LINE_BYTES) + call->taken) : call;
}

void *temporary(Call *call, size_t bytes) {
  void *start = room(call, bytes);
  call->taken += round_up(bytes, LINE_BYTES);
  return start;
}

/* The launcher's job, and the context that it finds its way back to. */
typedef struct {
  int64_t words[MOST_ARGUMENTS];
  const hotloop_context *context;
} Job;

static void work(void *turn, int64_t thread) { WORKER(&thread, NULL, NULL, turn); }

/* In place of Numba's thread pool. */
static void parallel_for(Code worker, void *arrays, void *sizes, void *steps, int64_t *turn, int64_t a, int64_t b, int count) {
  const hotloop_context *context = ((Job *)(intptr_t)turn[0])->context;
  context->parallel(context->pool, work, turn, count);
}

void launch_words(Call *call, Code kernel, const runtime_launcher_Schedule *schedule, const int64_t *words, int count) {
  int64_t threads = clip(schedule->work / THREAD_WORK, 1, call->threads);
  size_t shared = round_up(schedule->shared_bytes, LINE_BYTES) + LINE_BYTES;
  size_t per_thread = round_up(LINE_BYTES + schedule->scratch_bytes, PAGE_BYTES);
  Job job = {{WORD(kernel), WORD(WORKER), WORD(sched_yield), WORD(schedule), WORD(parallel_for), threads, shared, per_thread},
             call->context};
  memcpy(job.words + JOB_HEAD, words, count * sizeof *words);
  job.words[JOB_HEAD + count] = WORD(room(call, shared + threads * per_thread));
  if (call->context) RUN_JOB(job.words, JOB_HEAD + count + 1);
}

hotloop_status measure(Body body, const void *arguments, int64_t threads, size_t *bytes) {
  Call call = {.threads = threads};
  if (!bytes) return HOTLOOP_NULL;
  if (threads < 1 || threads > MOST_THREADS) return HOTLOOP_BAD_VALUE;
  TRY(body(&call, arguments));
  *bytes = call.needed;
  return HOTLOOP_OK;
}

static int clash(Array a, Array b) {
  uintptr_t first = (uintptr_t)a.start, second = (uintptr_t)b.start;
  if (!((a.use | b.use) & WRITTEN) || !first || !second || !a.count || !b.count) return 0;
  return first < second ? second - first < a.count * a.itemsize : first - second < b.count * b.itemsize;
}

hotloop_status run_arrays(const hotloop_context *context, Body body, const void *arguments, const Array *arrays, int count) {
  size_t needed;
  if (!context || (context->threads > 1 && !context->parallel)) return HOTLOOP_NULL;
  TRY(measure(body, arguments, context->threads, &needed));
  if (needed > (context->workspace ? context->workspace_bytes : 0)) return HOTLOOP_SMALL_WORKSPACE;
  for (int i = 0; i < count; i++) {
    if (!arrays[i].start && arrays[i].count && !(arrays[i].use & OPTIONAL)) return HOTLOOP_NULL;
    if ((uintptr_t)arrays[i].start % arrays[i].itemsize) return HOTLOOP_UNALIGNED;
    if (clash(arrays[i], (Array){context->workspace, needed, 1, WRITTEN})) return HOTLOOP_OVERLAP;
    for (int j = 0; j < i; j++)
      if (clash(arrays[i], arrays[j])) return HOTLOOP_OVERLAP;
  }
  return body(&(Call){context, context->threads}, arguments);
}
