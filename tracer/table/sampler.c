/* Decides which allocations are sampled: a Poisson process over the bytes allocated.
 *
 * Each thread counts down a random distance in bytes, and the request that ends it is sampled. The
 * mean distance, called the interval, is tuned to hold the cost steady. Each sample is weighted by
 * the probability that it really had, so the interval can change without biasing the totals. */
#include "tracer.h"

#include <stdlib.h>
#include <string.h>

enum {
    /* A job that allocates gigabytes a second is sampled this sparsely while it grows. */
    COARSE_INTERVAL_BYTES = 512 << 10,
    /* A job that has not grown for PLATEAU_AFTER_SAMPLES has no leak to find, and may be sampled
     * more sparsely. Each time that it then grows after all, the wait doubles, up to a limit. */
    PLATEAU_INTERVAL_BYTES = 2 << 20,
    PLATEAU_AFTER_SAMPLES = 128,
    MAX_DOUBLINGS = 8,
    /* A quiet job can afford this interval, which shows a leak of a few MiB as a hundred
     * samples. */
    FINE_INTERVAL_BYTES = 32 << 10,
    /* At a few microseconds each, this many samples cost under 0.1% of a core. */
    TARGET_SAMPLES_PER_S = 250,
    /* Finer sampling stops once it keeps this many more small samples alive than coarse would. */
    TARGET_LIVE_SAMPLES = 1024,
    /* The interval is tuned again after this many samples or this long, whichever comes first. */
    TUNE_AFTER_SAMPLES = 64,
    TUNE_AFTER_NS = 200 * 1000 * 1000,
    /* A countdown pauses every LEG_BYTES to check whether the job has gone quiet, which means that
     * no sample has tuned the interval for QUIET_AFTER_NS. */
    LEG_BYTES = 128 << 10,
    QUIET_AFTER_NS = 1000 * 1000 * 1000,
    /* Making a table costs about as much as running a small command, and most of those never come
     * to hold this much. So up to this much of a process goes unsampled. */
    UNSAMPLED_BYTES = 2 << 20,
    /* A process that holds less, but allocates this much in all, is at work and may leak slowly. */
    UNSAMPLED_TRAFFIC_BYTES = 32 << 20,
    /* The first bytes go unsampled. They are the loader's own requests, made when neither libc nor
     * a sanitizer is ready. */
    LOADER_BYTES = 256 << 10,
    /* A smaller MEMWHY_SAMPLE_BYTES is ignored. */
    MIN_FIXED_INTERVAL_BYTES = 256,
};

static const double LN2 = 0.6931471805599453;

__thread struct thread_locals self;

static uint64_t fixed_interval_bytes; /* from MEMWHY_SAMPLE_BYTES, or 0 to tune the interval */
static uint64_t unsampled_bytes;      /* the weight of the samples skipped for want of a table */

void sampler_configure(void) {
    char *text = getenv("MEMWHY_SAMPLE_BYTES");
    uint64_t bytes = text ? parse_number(&text, 10) : 0;
    fixed_interval_bytes = bytes >= MIN_FIXED_INTERVAL_BYTES && bytes <= UINT32_MAX ? bytes : 0;
}

uint64_t sampler_random(void) {
    static uint64_t seed_count;
    if (!self.random)
        self.random = hash_mix(hash_mix((uint64_t)traced_pid, (uintptr_t)&self),
                               __atomic_add_fetch(&seed_count, 1, __ATOMIC_RELAXED));
    self.random += 0x9E3779B97F4A7C15ULL;
    return hash_mix(hash_mix(self.random >> 29, self.random), 0);
}

static uint64_t max_u64(uint64_t a, uint64_t b) {
    return a > b ? a : b;
}

static uint64_t min_u64(uint64_t a, uint64_t b) {
    return a < b ? a : b;
}

/* Return ln(x) for a positive, normal `x`, from its binary exponent and the atanh series of its
 * mantissa. The tracer links no libm, as one more library would slow every process's start. */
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

/* This is p(x) = 1 - exp(-x), with x = size / interval. x is halved until a short Taylor series is
 * accurate, and p(2x) = p(x) * (2 - p(x)) undoes each halving. Above 16, p is 1 to six places. */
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

/* Set `countdown` to a distance of `bytes`, of which the first leg is at most LEG_BYTES. */
static void start_leg(struct countdown *countdown, uint64_t bytes) {
    countdown->left_bytes = min_u64(bytes, LEG_BYTES);
    countdown->later_legs_bytes = bytes - countdown->left_bytes;
}

uint64_t sampler_distance(uint64_t interval_bytes) {
    double uniform = (double)((sampler_random() >> 11) + 1) * 0x1p-53;
    return (uint64_t)(-natural_log(uniform) * (double)interval_bytes);
}

static void draw_with_interval(struct countdown *countdown, uint64_t interval) {
    start_leg(countdown, sampler_distance(interval));
    countdown->interval_bytes = interval;
}

/* Give `countdown` a new random distance, at the interval that is now in force. */
static void draw_distance(struct countdown *countdown) {
    uint64_t interval = table ? LOAD(table->state.drawn_interval_bytes) : 0;
    draw_with_interval(countdown, interval ? interval : sampler_first_interval());
}

/* Return whether the interval has gone untuned for QUIET_AFTER_NS. It is tuned only at samples, so
 * a job that went quiet after a busy start would wait minutes for its next sample, and a slow leak
 * would get no stack. */
static bool is_quiet(void) {
    if (!traced_pid || !syscalls_begin())
        return false;
    bool is_overdue = monotonic_ns() > LOAD(table->state.tuned_ns) + QUIET_AFTER_NS;
    syscalls_end();
    return is_overdue;
}

/* If `countdown` has only reached the end of a leg, start the next and return true. Return false if
 * its whole distance has run out.
 *
 * The exponential distribution is memoryless, so the rest of a distance may be drawn anew with a
 * finer interval without bias. */
static bool continue_next_leg(struct countdown *countdown) {
    uint64_t over_bytes = -countdown->left_bytes;
    if (over_bytes > countdown->later_legs_bytes)
        return false;
    uint64_t interval = table ? LOAD(table->state.quiet_interval_bytes) : 0;
    if (interval && interval < countdown->interval_bytes && !is_quiet())
        interval = LOAD(table->state.drawn_interval_bytes); /* it may have been tuned since */
    if (interval && interval < countdown->interval_bytes)
        draw_with_interval(countdown, interval);
    else
        start_leg(countdown, countdown->later_legs_bytes - over_bytes);
    return true;
}

void sampler_init(void) {
    self.random = unsampled_bytes = 0;
    self.countdown = (struct countdown){.left_bytes = is_constructed ? 0 : LOADER_BYTES};
}

bool sampler_should_record(size_t size, double chance) {
    if (table || fixed_interval_bytes || size >= UNSAMPLED_BYTES)
        return true;
    uint64_t weight = (uint64_t)((double)size / chance);
    if (__atomic_add_fetch(&unsampled_bytes, weight, __ATOMIC_RELAXED) > UNSAMPLED_TRAFFIC_BYTES)
        return true;
    if (!traced_pid || !syscalls_begin())
        return false;
    uint64_t faults = own_usage().faults - usage_at_start.faults;
    syscalls_end();
    return faults >= UNSAMPLED_BYTES / PAGE_BYTES;
}

double sampler_restart(struct countdown *countdown, size_t size) {
    /* The first request may precede the tracer's constructor. It starts a countdown of
     * LOADER_BYTES, so that a library whose constructor allocates a lot is still sampled. */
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
        draw_distance(countdown);
        if (!countdown_ends(countdown, size))
            return 0;
    }
    if (continue_next_leg(countdown))
        return 0;
    double chance = sampler_chance(size + CHARGE_BYTES, countdown->interval_bytes);
    draw_distance(countdown);
    return chance;
}

/* Count one sample, and return whether the job's memory is on a plateau. Growth is a rise in the
 * peak RSS. Below an earlier peak only the sampled total shows growth, and it counts only beyond
 * the sampling noise of four intervals. Needs the lock. */
static bool update_plateau(void) {
    struct tracer_state *state = &table->state;
    uint64_t high_water_bytes = table->header.high_water_bytes;
    uint64_t wait_samples = (uint64_t)PLATEAU_AFTER_SAMPLES << state->false_plateaus;
    bool has_grown = high_water_bytes > state->grown_high_water_bytes + COARSE_INTERVAL_BYTES ||
                     state->live_bytes > state->grown_live_bytes + 4 * PLATEAU_INTERVAL_BYTES;
    if (has_grown) {
        state->false_plateaus +=
            state->plateau_samples >= wait_samples && state->false_plateaus < MAX_DOUBLINGS;
        state->grown_high_water_bytes = high_water_bytes;
        state->grown_live_bytes = state->plateau_samples = 0;
    }
    if (++state->plateau_samples == wait_samples / 2) /* forget a peak that is over */
        state->grown_live_bytes = 0;
    if (state->plateau_samples < wait_samples || has_grown)
        state->grown_live_bytes = max_u64(state->grown_live_bytes, state->live_bytes);
    return state->plateau_samples >= wait_samples;
}

/* The interval is scaled to give TARGET_SAMPLES_PER_S, within a ceiling that depends on growth, and
 * a floor that depends on how many samples are alive. */
void sampler_tune(uint64_t now_ns) {
    struct tracer_state *state = &table->state;
    uint64_t interval = state->drawn_interval_bytes, samples = ++state->tuned_samples;
    interval = interval ? interval : sampler_first_interval();
    uint64_t elapsed_ns = now_ns - state->tuned_ns;
    uint64_t max_interval_bytes = update_plateau() ? PLATEAU_INTERVAL_BYTES : COARSE_INTERVAL_BYTES;
    bool is_too_sparse = interval > max_u64(max_interval_bytes, state->min_interval_bytes);
    if (samples < TUNE_AFTER_SAMPLES && elapsed_ns < TUNE_AFTER_NS && !is_too_sparse)
        return;
    double samples_per_s = (double)samples * 1e9 / (double)(elapsed_ns + 1);
    interval = (uint64_t)((double)interval * samples_per_s / TARGET_SAMPLES_PER_S);
    uint64_t crowded_interval_bytes =
        min_u64(state->small_bytes / TARGET_LIVE_SAMPLES, COARSE_INTERVAL_BYTES);
    bool is_crowded =
        state->pool_live[0] > state->small_bytes / COARSE_INTERVAL_BYTES + TARGET_LIVE_SAMPLES;
    uint64_t finest_bytes = max_u64(FINE_INTERVAL_BYTES, is_crowded ? crowded_interval_bytes : 0);
    finest_bytes = max_u64(fixed_interval_bytes ? fixed_interval_bytes : finest_bytes,
                           state->min_interval_bytes);
    interval = fixed_interval_bytes ? finest_bytes
                                    : max_u64(min_u64(interval, max_interval_bytes), finest_bytes);
    STORE(state->drawn_interval_bytes, interval);
    STORE(state->quiet_interval_bytes, finest_bytes);
    /* Readers derive their error bars from this, and most of a large heap was sampled coarsely. */
    STORE(table->header.interval_bytes,
          max_u64(interval, fixed_interval_bytes ? 0 : crowded_interval_bytes));
    STORE(state->tuned_ns, now_ns);
    state->tuned_samples = 0;
    if (now_ns - state->limits_read_ns >
        TUNE_AFTER_NS) { /* a program may set an rlimit at any time */
        state->limits_read_ns = now_ns;
        refusals_hook_if_limited();
    }
}
