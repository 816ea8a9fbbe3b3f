/* Keeps each site's resident bytes at the moment of the process's peak RSS. A site is one call
 * stack, with the total of its live samples.
 *
 * Memory is at its peak just before some of it is released, so that is when the kernel's high-water
 * mark is read. Each new peak starts an epoch. A site saves its total when it first changes within
 * an epoch, which gives a snapshot of all sites at a constant cost.
 *
 * The saved totals are of bytes requested. For a span (a large sample), the part that was never
 * touched is subtracted when the span is released, or else by the recorder. */
#include "tracer.h"

#include <sys/resource.h>
#include <unistd.h>

enum {
    /* A rise in RSS of 1/128 is a new peak. */
    RISE_DIVISOR = 128,
    /* Once over half of the peak's live bytes have been freed, the rise must be 1/20. A heap that
     * stays large after it was freed is still best explained by what filled it. */
    EMPTIED_RISE_DIVISOR = 20,
    /* Where the RSS must be read from /proc, that is done only once this much may have changed. */
    READ_EVERY_BYTES = 2 << 20,
    /* A large range's residency is estimated from this many reads of pagemap, to bound the time. */
    MAX_PIECES = 64,
    /* A site with no live samples is kept while it explains over 1/64 of the peak. */
    SHARE_DIVISOR = 64,
    /* At exit, only so many spans of at least this size are measured, to bound the delay. */
    MAX_SPANS_AT_EXIT = 64,
    MIN_SPAN_BYTES_AT_EXIT = 1 << 20,
};

/* Bits of an entry in /proc/self/pagemap. */
static const uint64_t PRESENT = 1ULL << 63, SWAPPED = 1ULL << 62, FILE_OR_SHARED = 1ULL << 61,
                      EXCLUSIVE = 1ULL << 56;

struct resident_size read_resident_size(void) {
    char text[64] = "", *cursor = text;
    int fd = open_file("/proc/self/statm", O_RDONLY);
    if (fd < 0)
        return (struct resident_size){0};
    SYSCALL(read, fd, text, sizeof text - 1);
    SYSCALL(close, fd);
    parse_number(&cursor, 10);
    uint64_t page_bytes = (uint64_t)getpagesize(), all_pages = parse_number(&cursor, 10);
    return (struct resident_size){all_pages * page_bytes, parse_number(&cursor, 10) * page_bytes};
}

/* Return the peak RSS, or 0 if the reading was skipped. `released_bytes` is about to be freed.
 *
 * The kernel's mark survives exec. Until this program exceeds the previous one's mark, the current
 * RSS stands in for it. */
static uint64_t high_water_bytes(size_t released_bytes) {
    struct resource_usage usage = own_usage();
    if (usage.peak_bytes > usage_at_start.peak_bytes)
        return usage.peak_bytes;
    uint64_t *faults = &table->state.faults_at_reading;
    if (released_bytes < READ_EVERY_BYTES && usage.faults - *faults < READ_EVERY_BYTES / PAGE_BYTES)
        return 0;
    *faults = usage.faults;
    return read_resident_size().all_bytes;
}

void peak_update(size_t released_bytes) {
    struct header *header = &table->header;
    uint64_t bytes = high_water_bytes(released_bytes);
    if (bytes <= header->high_water_bytes)
        return;
    header->high_water_bytes = bytes;
    bool has_emptied = table->state.live_bytes < table->state.live_bytes_at_peak / 2;
    if (bytes - header->peak_bytes < bytes / (has_emptied ? EMPTIED_RISE_DIVISOR : RISE_DIVISOR))
        return;
    table->state.live_bytes_at_peak = table->state.live_bytes;
    table->state.heap_bytes_at_peak = table->state.heap_bytes;
    header->peak_bytes = bytes;
    header->peak_ns = monotonic_ns();
    PUBLISH(header->peak_epoch, header->peak_epoch + 1);
}

/* Return the peak epoch that applies to `site`. The host and each GPU have a peak of their own. */
static uint32_t current_epoch(const struct site *site) {
    const struct device *device = site_device(site);
    return (uint32_t)(device ? LOAD(device->peak_epoch) : table->header.peak_epoch);
}

bool peak_needs_site(const struct site *site) {
    const struct device *device = site_device(site);
    uint64_t bytes = site->epoch == current_epoch(site) ? site->bytes_at_peak : site->live_bytes;
    return bytes > (device ? LOAD(device->peak_bytes) : table->header.peak_bytes) / SHARE_DIVISOR;
}

void peak_save_site(struct site *site) {
    uint32_t epoch = current_epoch(site);
    if (site->epoch == epoch)
        return;
    site->bytes_at_peak = site->live_bytes;
    site->dropped_bytes = 0;
    PUBLISH(site->epoch, epoch);
}

/* Return whether the page with this pagemap `entry` takes RAM or swap. `is_shared` says whether it
 * belongs to a shared mapping; in a private one, only anonymous pages count.
 *
 * A page that was only ever read is the kernel's zero page, and costs nothing. It is present but
 * not exclusive, which is otherwise true only of pages shared by a fork. */
static bool is_page_charged(uint64_t entry, bool is_shared) {
    if (is_shared)
        return entry & (PRESENT | SWAPPED);
    bool is_own = entry & EXCLUSIVE || table->header.has_forked;
    return !(entry & FILE_OR_SHARED) && (entry & SWAPPED || (entry & PRESENT && is_own));
}

/* Return the fraction of [start, end) that is in RAM or swap, or 1 if pagemap cannot be read.
 * `is_shared` says whether the range is a shared mapping. */
static double resident_fraction(uintptr_t start, uintptr_t end, bool is_shared) {
    int fd = open_file("/proc/self/pagemap", O_RDONLY);
    if (fd < 0)
        return 1;
    uint64_t *entries = (void *)table->state.scratch,
             window_pages = sizeof table->state.scratch / 8;
    uint64_t page_bytes = (uint64_t)getpagesize(), last = (end - 1) / page_bytes;
    uint64_t first = start / page_bytes, step = (last - first) / MAX_PIECES + 1;
    uint64_t checked = 0, resident = 0;
    step = step < window_pages ? window_pages : step;
    for (uint64_t page = first + (step - window_pages) / 2; page <= last; page += step) {
        uint64_t wanted = last - page < window_pages ? last - page + 1 : window_pages;
        long got = SYSCALL(pread64, fd, entries, 8 * wanted, 8 * page);
        for (long i = 0; i < got / 8; i++, checked++)
            resident += is_page_charged(entries[i], is_shared);
    }
    SYSCALL(close, fd);
    return checked ? (double)resident / (double)checked : 1;
}

/* Return whether `span` counts toward the last peak. Python's arenas never do, as the objects in
 * them are counted instead. */
static bool existed_at_peak(const struct sample *span) {
    return span->born_ns <= table->header.peak_ns && table->sites[span->site].kind != SITE_PYMALLOC;
}

void peak_note_release(const struct sample *span, uintptr_t start, uintptr_t end) {
    struct site *site = &table->sites[span->site];
    if (!existed_at_peak(span))
        return;
    double part_bytes = (double)span->weight * (double)(end - start) / (double)span->size;
    uint64_t untouched_bytes =
        (uint64_t)(part_bytes * (1 - resident_fraction(start, end, site->kind == SITE_SHARED)));
    peak_save_site(site);
    site->bytes_at_peak -=
        untouched_bytes < site->bytes_at_peak ? untouched_bytes : site->bytes_at_peak;
}

void peak_note_drop(const struct sample *span, size_t bytes) {
    struct site *site = &table->sites[span->site];
    if (!existed_at_peak(span))
        return;
    peak_save_site(site);
    site->dropped_bytes += bytes;
    if (site->dropped_bytes > site->span_bytes)
        site->dropped_bytes = site->span_bytes;
}

void peak_note_exit(void) {
    peak_update(SIZE_MAX);
    unsigned spans_left = MAX_SPANS_AT_EXIT;
    for (uint32_t slot = table->state.pool_count[1] - 1; slot && spans_left; slot--) {
        struct sample *span = &table->samples[POOL_SLOTS + slot];
        if (!span->address || span->size < MIN_SPAN_BYTES_AT_EXIT)
            continue;
        enum site_kind kind = table->sites[span->site].kind;
        if (kind == SITE_PYMALLOC)
            continue;
        double fraction =
            resident_fraction(span->address, span->address + span->size, kind == SITE_SHARED);
        /* The low bit tells "none resident" from 0, which means "not measured". */
        span->resident_at_exit = (uint64_t)(fraction * (double)span->size) | 1;
        spans_left--;
    }
}
