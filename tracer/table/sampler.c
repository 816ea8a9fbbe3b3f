/* Poisson sampling by bytes. Each sample is weighted by the chance that it really had, so the
 * interval can follow the job without biasing the totals. */
#include "tracer.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A job that allocates gigabytes a second is sampled this sparsely while it grows. */
    COARSE_INTERVAL_BYTES = 512 << 10,
    /* Once it has not grown for this many samples, they have nothing to find, and may be sparser.
     * Each time that it then grows after all, the wait doubles. */
    LEVEL_INTERVAL_BYTES = 2 << 20,
    LEVEL_AFTER_SAMPLES = 128,
    MAX_DOUBLINGS = 8,
    /* A quiet job affords this one, which shows a leak of a few MiB as a hundred samples. */
    FINE_INTERVAL_BYTES = 32 << 10,
    /* At a few microseconds each, this many samples cost under 0.1% of a core. */
    TARGET_SAMPLES_PER_S = 250,
    /* Finer sampling stops once it keeps this many more small samples alive than coarse would. */
    TARGET_LIVE_SAMPLES = 1024,
    TUNE_AFTER_SAMPLES = 64,
    TUNE_AFTER_NS = 200 * 1000 * 1000,
    /* A countdown stops this often to see whether the job has had no sample for this long. */
    LEG_BYTES = 128 << 10,
    QUIET_AFTER_NS = 1000 * 1000 * 1000,
    /* Making a table costs about as much as running a small command, and most of those never come
     * to hold this much. So up to this much of a process goes unsampled. */
    UNSAMPLED_BYTES = 2 << 20,
    /* One that holds less, but allocates this much in all, is at work and may leak slowly. */
    UNSAMPLED_TRAFFIC_BYTES = 32 << 20,
    /* The loader's own requests come first, when neither libc nor a sanitizer is ready. */
    LOADER_BYTES = 256 << 10,
    LEAST_INTERVAL_BYTES = 256,
};

static const double LN2 = 0.6931471805599453;

__thread struct thread self;

static uint64_t fixed_interval_bytes, unsampled_bytes;

void sampler_configure(void) {
    char *text = getenv("MEMWHY_SAMPLE_BYTES");
    uint64_t bytes = text ? parse_number(&text, 10) : 0;
    fixed_interval_bytes = bytes >= LEAST_INTERVAL_BYTES && bytes <= UINT32_MAX ? bytes : 0;
}

uint64_t sampler_random(void) {
    static uint64_t threads;
    if (!self.random)
        self.random = hash_mix(hash_mix((uint64_t)traced_pid, (uintptr_t)&self),
                               __atomic_add_fetch(&threads, 1, __ATOMIC_RELAXED));
    self.random += 0x9E3779B97F4A7C15ULL;
    return hash_mix(hash_mix(self.random >> 29, self.random), 0);
}

static uint64_t larger(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static uint64_t smaller(uint64_t a, uint64_t b) {
    return a < b ? a : b;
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
    return fixed_interval_bytes ? fixed_interval_bytes : COARSE_INTERVAL_BYTES;
}

static void start_leg(struct countdown *countdown, uint64_t bytes) {
    countdown->left_bytes = smaller(bytes, LEG_BYTES);
    countdown->beyond_bytes = bytes - countdown->left_bytes;
}

uint64_t sampler_distance(uint64_t interval_bytes) {
    double uniform = (double)((sampler_random() >> 11) + 1) * 0x1p-53;
    return (uint64_t)(-natural_log(uniform) * (double)interval_bytes);
}

static void draw_with(struct countdown *countdown, uint64_t interval) {
    start_leg(countdown, sampler_distance(interval));
    countdown->interval_bytes = interval;
}

static void draw(struct countdown *countdown) {
    uint64_t interval = table ? LOAD(table->state.drawn_interval_bytes) : 0;
    draw_with(countdown, interval ? interval : sampler_first_interval());
}

/* The interval is tuned only at samples. A job that has gone quiet after a busy start would wait
 * minutes for its next one, and a slow leak would have no line. */
static bool is_quiet(void) {
    if (!traced_pid || !calls_begin())
        return false;
    bool is_overdue = monotonic_ns() > LOAD(table->state.tuned_ns) + QUIET_AFTER_NS;
    calls_end();
    return is_overdue;
}

/* Whether a countdown that has run out was only at the end of a leg. The distances have no memory,
 * so the rest of one may be drawn anew with another mean. */
static bool goes_on(struct countdown *countdown) {
    uint64_t over_bytes = -countdown->left_bytes;
    if (over_bytes > countdown->beyond_bytes)
        return false;
    uint64_t interval = table ? LOAD(table->state.quiet_interval_bytes) : 0;
    if (interval && interval < countdown->interval_bytes && !is_quiet())
        interval = LOAD(table->state.drawn_interval_bytes); /* it may have been tuned since */
    if (interval && interval < countdown->interval_bytes)
        draw_with(countdown, interval);
    else
        start_leg(countdown, countdown->beyond_bytes - over_bytes);
    return true;
}

void sampler_init(void) {
    self.random = unsampled_bytes = 0;
    self.countdown = (struct countdown){.left_bytes = is_constructed ? 0 : LOADER_BYTES};
}

bool sampler_is_wanted(size_t size, double chance) {
    if (table || fixed_interval_bytes || size >= UNSAMPLED_BYTES)
        return true;
    uint64_t weight = (uint64_t)((double)size / chance);
    if (__atomic_add_fetch(&unsampled_bytes, weight, __ATOMIC_RELAXED) > UNSAMPLED_TRAFFIC_BYTES)
        return true;
    if (!traced_pid || !calls_begin())
        return false;
    uint64_t faults = own_usage().faults - usage_at_start.faults;
    calls_end();
    return faults >= UNSAMPLED_BYTES / PAGE_BYTES;
}

double sampler_restart(struct countdown *countdown, size_t size) {
    /* A library whose constructor allocates a lot is still seen. */
    static bool has_begun;
    if (!has_begun && !has_started) {
        has_begun = true;
        sampler_init();
        if (!countdown_ends(countdown, size))
            return 0;
    }
    if (!has_started)
        tracer_start();
    if (!countdown->interval_bytes) {
        draw(countdown);
        if (!countdown_ends(countdown, size))
            return 0;
    }
    if (goes_on(countdown))
        return 0;
    double chance = sampler_chance(size + CHARGE_BYTES, countdown->interval_bytes);
    draw(countdown);
    return chance;
}

/* Below an earlier peak only the samples show growth, and only beyond their own noise. */
static bool is_level(void) {
    struct state *state = &table->state;
    uint64_t high_water_bytes = table->header.high_water_bytes;
    uint64_t wait = (uint64_t)LEVEL_AFTER_SAMPLES << state->false_levels;
    bool has_grown = high_water_bytes > state->grown_high_water_bytes + COARSE_INTERVAL_BYTES ||
                     state->live_bytes > state->grown_live_bytes + 4 * LEVEL_INTERVAL_BYTES;
    if (has_grown) {
        state->false_levels += state->level_samples >= wait && state->false_levels < MAX_DOUBLINGS;
        state->grown_high_water_bytes = high_water_bytes;
        state->grown_live_bytes = state->level_samples = 0;
    }
    if (++state->level_samples == wait / 2) /* forget a peak that is over */
        state->grown_live_bytes = 0;
    if (state->level_samples < wait || has_grown)
        state->grown_live_bytes = larger(state->grown_live_bytes, state->live_bytes);
    return state->level_samples >= wait;
}

/* Called for each sample, with the table locked. */
void sampler_tune(uint64_t now) {
    struct state *state = &table->state;
    uint64_t interval = state->drawn_interval_bytes, samples = ++state->tuned_samples;
    interval = interval ? interval : sampler_first_interval();
    uint64_t elapsed = now - state->tuned_ns;
    uint64_t most_bytes = is_level() ? LEVEL_INTERVAL_BYTES : COARSE_INTERVAL_BYTES;
    bool is_too_sparse = interval > larger(most_bytes, state->least_interval_bytes);
    if (samples < TUNE_AFTER_SAMPLES && elapsed < TUNE_AFTER_NS && !is_too_sparse)
        return;
    double rate = (double)samples * 1e9 / (double)(elapsed + 1);
    interval = (uint64_t)((double)interval * rate / TARGET_SAMPLES_PER_S);
    uint64_t crowded_bytes =
        smaller(state->small_bytes / TARGET_LIVE_SAMPLES, COARSE_INTERVAL_BYTES);
    bool is_crowded =
        state->pool_live[0] > state->small_bytes / COARSE_INTERVAL_BYTES + TARGET_LIVE_SAMPLES;
    uint64_t finest = larger(FINE_INTERVAL_BYTES, is_crowded ? crowded_bytes : 0);
    finest =
        larger(fixed_interval_bytes ? fixed_interval_bytes : finest, state->least_interval_bytes);
    interval = fixed_interval_bytes ? finest : larger(smaller(interval, most_bytes), finest);
    STORE(state->drawn_interval_bytes, interval);
    STORE(state->quiet_interval_bytes, finest);
    /* Readers take their errors from this, and most of a large heap was sampled coarsely. */
    STORE(table->header.interval_bytes, larger(interval, fixed_interval_bytes ? 0 : crowded_bytes));
    STORE(state->tuned_ns, now);
    state->tuned_samples = 0;
    if (now - state->limits_read_ns > TUNE_AFTER_NS) { /* a program may set one at any time */
        state->limits_read_ns = now;
        refusals_watch_small();
    }
}
