/* Poisson sampling by bytes. Each sample is weighted by the chance that it really had, so the
 * interval can follow the job without biasing the totals. */
#include "tracer.h"

#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

enum {
    /* A job that allocates gigabytes a second is sampled this sparsely, and no more so. */
    COARSE_INTERVAL_BYTES = 512 << 10,
    /* A quiet job affords this one, which shows a leak of a few MiB as a hundred samples. */
    FINE_INTERVAL_BYTES = 32 << 10,
    /* At a few microseconds each, this many samples cost under 0.1% of a core. */
    TARGET_SAMPLES_PER_S = 250,
    /* Finer sampling stops where it would keep more than this many small samples alive. */
    TARGET_LIVE_SAMPLES = 1024,
    /* A job that has gone quiet stays sparsely sampled until the clock is read. */
    CLOCK_EVERY_SAMPLES = 2,
    TUNE_AFTER_SAMPLES = 64,
    TUNE_AFTER_NS = 200 * 1000 * 1000,
    /* Most short commands allocate less than this in all, and so never make a table. */
    UNSAMPLED_START_BYTES = 1 << 20,
};

static const double LN2 = 0.6931471805599453;

__thread struct thread self;

uint64_t monotonic_ns(void) {
    struct timespec now;
    syscall(SYS_clock_gettime, CLOCK_MONOTONIC, &now); /* another preload may fake libc's */
    return (uint64_t)now.tv_sec * 1000000000 + (uint64_t)now.tv_nsec;
}

uint64_t sampler_random(void) {
    if (!self.random)
        self.random = hash_mix(monotonic_ns(), (uintptr_t)&self);
    self.random += 0x9E3779B97F4A7C15ULL;
    return hash_mix(hash_mix(self.random >> 29, self.random), 0);
}

/* The tracer links no libm: one more library would slow every process's start. */
static double natural_log(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    int exponent = (int)(bits >> 52) - 1023;
    bits = (bits & ((1ULL << 52) - 1)) | 1023ULL << 52;
    memcpy(&x, &bits, sizeof x);
    double r = (x - 1) / (x + 1), r2 = r * r;
    double series = 1 + r2 * (1. / 3 + r2 * (1. / 5 + r2 * (1. / 7 + r2 * (1. / 9 + r2 / 11))));
    return exponent * LN2 + 2 * r * series;
}

/* 1 - exp(-size / interval), from its series and the rule for doubling the argument. */
double sampler_chance(uint64_t size, uint64_t interval_bytes) {
    double x = (double)size / (double)interval_bytes;
    if (x > 16)
        return 1;
    int halvings = 0;
    for (; x > 0.03125; x /= 2)
        halvings++;
    double chance = x * (1 - x / 2 * (1 - x / 3 * (1 - x / 4)));
    while (halvings--)
        chance *= 2 - chance;
    return chance;
}

uint64_t sampler_first_interval(void) {
    return COARSE_INTERVAL_BYTES;
}

static void draw(struct countdown *countdown) {
    uint64_t interval = table ? LOAD(table->header.interval_bytes) : COARSE_INTERVAL_BYTES;
    double uniform = (double)((sampler_random() >> 11) + 1) * 0x1p-53;
    countdown->left_bytes = (uint64_t)(-natural_log(uniform) * (double)interval);
    countdown->interval_bytes = interval;
}

void sampler_init(void) {
    self.random = 0;
    self.countdown = (struct countdown){.left_bytes = UNSAMPLED_START_BYTES};
}

double sampler_restart(struct countdown *countdown, size_t size) {
    /* The first calls may come from the loader, before libc or a sanitizer is ready. A library
     * whose constructor allocates a lot is still seen. */
    static bool has_begun;
    if (!has_begun && !traced_pid) {
        has_begun = true;
        sampler_init();
        if (!countdown_ends(countdown, size))
            return 0;
    }
    if (!table_folder[0])
        table_init();
    if (!countdown->interval_bytes) {
        draw(countdown);
        if (!countdown_ends(countdown, size))
            return 0;
    }
    double chance = sampler_chance(size + CHARGE_BYTES, countdown->interval_bytes);
    draw(countdown);
    return chance;
}

static uint64_t larger(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

/* Called for each sample, with the table locked. */
void sampler_tune(void) {
    struct state *state = &table->state;
    uint64_t interval = table->header.interval_bytes, samples = ++state->tuned_samples;
    if (samples > 1 && samples % CLOCK_EVERY_SAMPLES)
        return;
    uint64_t now = monotonic_ns(), elapsed = now - state->tuned_ns;
    if (samples < TUNE_AFTER_SAMPLES && elapsed < TUNE_AFTER_NS)
        return;
    double rate = (double)samples * 1e9 / (double)(elapsed + 1);
    interval = (uint64_t)((double)interval * rate / TARGET_SAMPLES_PER_S);
    interval = larger(interval, state->small_bytes / TARGET_LIVE_SAMPLES);
    if (interval > COARSE_INTERVAL_BYTES)
        interval = COARSE_INTERVAL_BYTES;
    interval = larger(larger(interval, FINE_INTERVAL_BYTES), state->least_interval_bytes);
    STORE(table->header.interval_bytes, interval);
    state->tuned_ns = now;
    state->tuned_samples = 0;
    refusals_watch_small(); /* a program may set its own limit at any time */
}
