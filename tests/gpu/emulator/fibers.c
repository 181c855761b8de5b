/* Runs a kernel that has been compiled for the CPU, a block at a time, with a fiber for each of its threads.

A thread runs until it must wait, and a warp until all of its threads are at the block's barrier. So whoever goes first
is as far ahead as the kernel allows, and reads poison if a barrier is missing.

An asynchronous copy poisons its destination when it starts, and fills it only when its thread waits for its group. So it
ends as late, and begins to write as early, as the PTX manual allows. */
#undef _FORTIFY_SOURCE /* which forbids a jump to another stack */
#include <math.h>
#include <setjmp.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { MOST = 1024, WARP = 32, STACK = 1 << 17, CHUNK = 16, MOST_COPIES = 256 };
enum State { READY, SHUFFLE, MMA, MATRICES, BARRIER, DONE };
enum Fault { NONE, DIVERGED_WARP, DIVERGED_BLOCK };
enum Order { FORWARDS, BACKWARDS, SCATTERED };
enum Element { TF32, BF16, F16 };

struct Copy {
  char *dest, bytes[CHUNK];
  int group;
};

static struct Thread {
  jmp_buf place;
  enum State state;
  int site; /* in the kernel, of what it waits at */
  uint32_t given[6];
  int form; /* the elements of a product, or whether matrices are transposed */
  float *sums;
  struct Copy copies[MOST_COPIES]; /* a ring of those in flight */
  int started, finished, groups;
} threads[MOST];
static jmp_buf scheduler;
static void (*kernel)(void **);
static void **arguments;
static int made;

int32_t thread_number, block_number, block_size, misaligned, bank_conflicts, abandoned_copies;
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

void mma(int site, enum Element element, const uint32_t *factors, float *sums) {
  memcpy(threads[thread_number].given, factors, sizeof threads->given);
  threads[thread_number].form = element, threads[thread_number].sums = sums;
  wait_at(MMA, site);
}

/* A shared address is the lower half of the host's. */
static char *chunk_at(uint32_t address) {
  misaligned |= address % CHUNK;
  return shared_memory + (int32_t)(address - (uintptr_t)shared_memory);
}

uint32_t *load_matrices(int site, int transposed, uint32_t address) {
  threads[thread_number].form = transposed, threads[thread_number].given[4] = address;
  wait_at(MATRICES, site);
  return threads[thread_number].given;
}

void copy_async(uint32_t address, const char *source, int exists) {
  struct Thread *current = threads + thread_number;
  if (current->started - current->finished == MOST_COPIES) current->finished++; /* it then stays poison */
  struct Copy *copy = current->copies + current->started++ % MOST_COPIES;
  *copy = (struct Copy){.dest = memset(chunk_at(address), 0xFF, CHUNK), .group = current->groups};
  if (exists) misaligned |= (uintptr_t)source % CHUNK, memcpy(copy->bytes, source, CHUNK);
}

void commit_copies(void) { threads[thread_number].groups++; }

void wait_for_copies(int pending) {
  struct Thread *current = threads + thread_number;
  for (; current->finished < current->started; current->finished++) {
    struct Copy *copy = current->copies + current->finished % MOST_COPIES;
    if (copy->group >= current->groups - pending) break;
    memcpy(copy->dest, copy->bytes, CHUNK);
  }
}

/* What libdevice has, and the C library lacks. */
double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
float normcdff(float x) { return normcdf(x); }

static float from_bits(uint32_t bits) {
  float value;
  memcpy(&value, &bits, 4);
  return value;
}

float from_f16(uint16_t bits) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  float size = exponent == 31 ? (fraction ? NAN : INFINITY)
               : exponent     ? from_bits((exponent + 112) << 23 | fraction << 13)
                              : fraction * 0x1p-24f;
  return bits >> 15 ? -size : size;
}

/* The nearest even 16-bit real with so many bits after the point, and with this least exponent. */
static uint32_t narrowed(float x, int bits, int least) {
  if (isnan(x)) return 0x7FFF;
  uint32_t infinity = 0x7FFF >> bits << bits, size = infinity;
  if (isfinite(x)) {
    int exponent = x && ilogbf(x) > least ? ilogbf(x) : least;
    size = ((exponent - least) << bits) + (uint32_t)rint(ldexp(fabsf(x), bits - exponent));
  }
  return (signbit(x) ? 0x8000 : 0) | (size < infinity ? size : infinity);
}

uint32_t to_bf16x2(float upper, float lower) { return narrowed(upper, 7, -126) << 16 | narrowed(lower, 7, -126); }
uint32_t to_f16x2(float upper, float lower) { return narrowed(upper, 10, -14) << 16 | narrowed(lower, 10, -14); }

/* The first or the second element of a word. TF32 has one, whose lowest 13 bits are ignored. */
static float element_of(uint32_t word, enum Element element, int which) {
  uint16_t half = word >> 16 * which;
  return element == TF32 ? from_bits(word & ~0x1FFFu) : element == BF16 ? from_bits((uint32_t)half << 16) : from_f16(half);
}

/* The fragments of m16n8k8 for .tf32, and of m16n8k16 for .bf16 and .f16, from the PTX ISA's figures. */
static void multiply(struct Thread *warp) {
  float a[16][16], b[16][8], c[16][8] = {0};
  int in_word = warp->form == TF32 ? 1 : 2;
  for (int lane = 0; lane < WARP; lane++)
    for (int which = 0; which < in_word; which++) {
      int group = lane / 4, k = lane % 4 * in_word + which, further = 4 * in_word;
      for (int i = 0; i < 4; i++) a[group + i % 2 * 8][k + i / 2 * further] = element_of(warp[lane].given[i], warp->form, which);
      for (int i = 0; i < 2; i++) b[k + i * further][group] = element_of(warp[lane].given[4 + i], warp->form, which);
    }
  for (int row = 0; row < 16; row++)
    for (int k = 0; k < 8 * in_word; k++)
      for (int column = 0; column < 8; column++) c[row][column] += a[row][k] * b[k][column];
  for (int lane = 0; lane < WARP; lane++)
    for (int i = 0; i < 4; i++) warp[lane].sums[i] += c[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
}

/* `ldmatrix.x4`. A matrix has a conflict unless its rows lie in different banks. */
static void distribute(struct Thread *warp) {
  for (int i = 0; i < 4; i++) {
    uint16_t matrix[8][8];
    int banks = 0;
    for (int row = 0; row < 8; row++) {
      uint32_t address = warp[8 * i + row].given[4];
      memcpy(matrix[row], chunk_at(address), CHUNK);
      banks |= 1 << address / CHUNK % 8;
    }
    bank_conflicts += banks != 0xFF;
    for (int lane = 0; lane < WARP; lane++) {
      int g = lane / 4, t = lane % 4 * 2;
      warp[lane].given[i] = warp->form ? matrix[t][g] | (uint32_t)matrix[t + 1][g] << 16
                                       : matrix[g][t] | (uint32_t)matrix[g][t + 1] << 16;
    }
  }
}

static void live(void) {
  for (;;) {
    wait_at(DONE, 0);
    threads[thread_number].started = threads[thread_number].finished = 0;
    kernel(arguments);
    abandoned_copies += threads[thread_number].started - threads[thread_number].finished;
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
    else if (warp->state == MATRICES) distribute(warp);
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
  kernel = code, arguments = given, block_size = size, shared_memory = shared;
  misaligned = bank_conflicts = abandoned_copies = 0;
  for (int i = 0; i < blocks; i++) {
    block_number = turn(order, i, blocks);
    memset(shared, 0xFF, bytes);
    enum Fault fault = run_block(order);
    if (fault) return made = 0, fault; /* the fibers are stuck within the kernel */
  }
  return NONE;
}
