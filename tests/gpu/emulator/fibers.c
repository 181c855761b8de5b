/* Runs a kernel that has been compiled for the CPU, a block at a time, with a fiber for each of its threads.

A thread runs until it must wait, and a warp until all of its threads are at the block's barrier. So whoever goes first
is as far ahead as the kernel allows, and reads poison if a barrier is missing. */
#undef _FORTIFY_SOURCE /* which forbids a jump to another stack */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { MOST = 1024, WARP = 32, STACK = 1 << 17 };
enum State { READY, SHUFFLE, MMA, BARRIER, DONE };
enum Fault { NONE, DIVERGED_WARP, DIVERGED_BLOCK };
enum Order { FORWARDS, BACKWARDS, SCATTERED };

static struct Thread {
  jmp_buf place;
  enum State state;
  int site; /* in the kernel, of what it waits at */
  uint32_t given[6];
  float *sums;
} threads[MOST];
static jmp_buf scheduler;
static void (*kernel)(void **);
static void **arguments;
static int made;

int32_t thread_number, block_number, block_size, misaligned;
char *shared_memory;

static void wait_at(enum State state, int site) {
  struct Thread *current = threads + thread_number;
  current->state = state, current->site = site;
  if (!_setjmp(current->place)) _longjmp(scheduler, 1);
}

void barrier(int site) { wait_at(BARRIER, site); }

uint32_t shuffle(int site, uint32_t value, uint32_t distance) {
  uint32_t *given = threads[thread_number].given;
  given[0] = value, given[1] = distance;
  wait_at(SHUFFLE, site);
  return given[2];
}

void mma(int site, const uint32_t *factors, float *sums) {
  memcpy(threads[thread_number].given, factors, sizeof threads->given);
  threads[thread_number].sums = sums;
  wait_at(MMA, site);
}

/* What libdevice has, and the C library lacks. */
double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
float normcdff(float x) { return normcdf(x); }

static float tf32(uint32_t bits) {
  float value;
  bits &= ~0x1FFFu;
  memcpy(&value, &bits, 4);
  return value;
}

/* The fragments of m16n8k8 for .tf32, from the PTX ISA's figures. */
static void multiply(struct Thread *warp) {
  float a[16][8], b[8][8];
  for (int lane = 0; lane < WARP; lane++) {
    for (int i = 0; i < 4; i++) a[lane / 4 + i % 2 * 8][lane % 4 + i / 2 * 4] = tf32(warp[lane].given[i]);
    for (int i = 0; i < 2; i++) b[lane % 4 + i * 4][lane / 4] = tf32(warp[lane].given[4 + i]);
  }
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++)
      for (int k = 0; k < 8; k++) warp[lane].sums[i] += a[lane / 4 + i / 2 * 8][k] * b[k][lane % 4 * 2 + i % 2];
}

static void live(void) {
  for (;;) {
    wait_at(DONE, 0);
    kernel(arguments);
  }
}

static void make_fibers(int count) {
  static ucontext_t context;
  for (; made < count; made++) {
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = malloc(STACK), .ss_size = STACK};
    makecontext(&context, live, 0);
    thread_number = made;
    if (!_setjmp(scheduler)) setcontext(&context);
  }
}

static __attribute__((noinline)) void resume(int number) {
  thread_number = number;
  if (!_setjmp(scheduler)) _longjmp(threads[number].place, 1);
}

/* A prime step visits them all. */
static int64_t turn(enum Order order, int64_t i, int64_t count) {
  return order == FORWARDS ? i : order == BACKWARDS ? count - 1 - i : (i * 2147483659 + count / 2) % count;
}

static int together(const struct Thread *first, int count) {
  for (int i = 1; i < count; i++)
    if (first[i].state != first->state || first[i].site != first->site) return 0;
  return 1;
}

static enum Fault run_warp(int first, enum Order order) {
  struct Thread *warp = threads + first;
  for (;;) {
    for (int i = 0; i < WARP; i++) resume(first + turn(order, i, WARP));
    if (!together(warp, WARP)) return DIVERGED_WARP;
    if (warp->state >= BARRIER) return NONE;
    if (warp->state == MMA) multiply(warp);
    else for (int lane = 0; lane < WARP; lane++) warp[lane].given[2] = warp[lane ^ warp[lane].given[1]].given[0];
  }
}

static enum Fault run_block(enum Order order) {
  do {
    for (int i = 0; i < block_size / WARP; i++)
      if (run_warp(WARP * turn(order, i, block_size / WARP), order)) return DIVERGED_WARP;
    if (!together(threads, block_size)) return DIVERGED_BLOCK;
  } while (threads->state != DONE);
  return NONE;
}

enum Fault launch(void (*code)(void **), void **given, int blocks, int size, char *shared, int bytes, enum Order order) {
  make_fibers(size);
  kernel = code, arguments = given, block_size = size, shared_memory = shared, misaligned = 0;
  for (int i = 0; i < blocks; i++) {
    block_number = turn(order, i, blocks);
    memset(shared, 0xFF, bytes);
    enum Fault fault = run_block(order);
    if (fault) return made = 0, fault; /* the fibers are stuck within the kernel */
  }
  return NONE;
}
