/* Keeps each site's resident bytes at the moment when the process was largest.
 *
 * Memory is at its peak just before some of it is released, so that is when the kernel's
 * high-water mark is read. Each new peak starts an epoch, and a site saves its total when it first
 * changes within one, which keeps the whole picture at a constant cost. The saved totals are of
 * bytes asked for. A span's untouched part is taken off as it is released, or by the recorder. */
#include "tracer.h"

#include <sys/resource.h>
#include <unistd.h>

enum {
    /* A rise of this fraction is a new peak. */
    RISE_DIVISOR = 128,
    /* But a heap that stays large after it was freed must rise by this one: its peak is still best
     * explained by what filled it. */
    EMPTIED_RISE_DIVISOR = 20,
    /* Where the size must be read from a file, it is only after this much may have changed. */
    READ_EVERY_BYTES = 2 << 20,
    /* A larger range is judged from this many pieces, which bounds the time. */
    MAX_PIECES = 64,
    /* An idle site is kept while it explains at least this fraction of the peak. */
    SHARE_DIVISOR = 64,
    MAX_SPANS_AT_EXIT = 64,
    LEAST_BYTES_AT_EXIT = 1 << 20,
};

static const uint64_t PRESENT = 1ULL << 63, SWAPPED = 1ULL << 62, FILE_OR_SHARED = 1ULL << 61,
                      EXCLUSIVE = 1ULL << 56;

struct resident peak_read_resident(void) {
    char text[64] = "", *at = text;
    int fd = open_file("/proc/self/statm", O_RDONLY);
    if (fd < 0)
        return (struct resident){0};
    CALL(read, fd, text, sizeof text - 1);
    CALL(close, fd);
    parse_number(&at, 10);
    uint64_t page_bytes = (uint64_t)getpagesize(), all_pages = parse_number(&at, 10);
    return (struct resident){all_pages * page_bytes, parse_number(&at, 10) * page_bytes};
}

/* The kernel's mark survives exec. While it is another program's, the present size stands in. */
static uint64_t high_water_bytes(size_t released_bytes) {
    struct usage usage = own_usage();
    if (usage.peak_bytes > usage_at_start.peak_bytes)
        return usage.peak_bytes;
    uint64_t *faults = &table->state.faults_at_reading;
    if (released_bytes < READ_EVERY_BYTES && usage.faults - *faults < READ_EVERY_BYTES / PAGE_BYTES)
        return 0;
    *faults = usage.faults;
    return peak_read_resident().all_bytes;
}

void peak_look(size_t released_bytes) {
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

/* Each device has a peak of its own. */
static uint32_t epoch_of(const struct site *site) {
    const struct device *device = device_of(site);
    return (uint32_t)(device ? LOAD(device->peak_epoch) : table->header.peak_epoch);
}

bool peak_needs(const struct site *site) {
    const struct device *device = device_of(site);
    uint64_t bytes = site->epoch == epoch_of(site) ? site->bytes_at_peak : site->live_bytes;
    return bytes > (device ? LOAD(device->peak_bytes) : table->header.peak_bytes) / SHARE_DIVISOR;
}

void peak_save(struct site *site) {
    uint32_t epoch = epoch_of(site);
    if (site->epoch == epoch)
        return;
    site->bytes_at_peak = site->live_bytes;
    site->dropped_bytes = 0;
    PUBLISH(site->epoch, epoch);
}

/* A page that was only ever read is the kernel's one page of zeros, and costs nothing. It is
 * present but not exclusive, as otherwise only pages that were shared by a fork are. */
static bool counts(uint64_t entry, bool is_shared) {
    if (is_shared)
        return entry & (PRESENT | SWAPPED);
    bool is_own = entry & EXCLUSIVE || table->header.has_forked;
    return !(entry & FILE_OR_SHARED) && (entry & SWAPPED || (entry & PRESENT && is_own));
}

/* The share of a range that is in memory; 1 if the kernel will not tell. */
static double resident_share(uintptr_t start, uintptr_t end, bool is_shared) {
    int fd = open_file("/proc/self/pagemap", O_RDONLY);
    if (fd < 0)
        return 1;
    uint64_t *entries = (void *)table->state.scratch, room = sizeof table->state.scratch / 8;
    uint64_t page_bytes = (uint64_t)getpagesize(), last = (end - 1) / page_bytes;
    uint64_t first = start / page_bytes, step = (last - first) / MAX_PIECES + 1;
    uint64_t seen = 0, resident = 0;
    step = step < room ? room : step;
    for (uint64_t page = first + (step - room) / 2; page <= last; page += step) {
        uint64_t wanted = last - page < room ? last - page + 1 : room;
        long got = CALL(pread64, fd, entries, 8 * wanted, 8 * page);
        for (long i = 0; i < got / 8; i++, seen++)
            resident += counts(entries[i], is_shared);
    }
    CALL(close, fd);
    return seen ? (double)resident / (double)seen : 1;
}

static bool was_in_peak(const struct sample *span) {
    return span->born_ns <= table->header.peak_ns && table->sites[span->site].kind != SITE_PYMALLOC;
}

void peak_note_release(const struct sample *span, uintptr_t start, uintptr_t end) {
    struct site *site = &table->sites[span->site];
    if (!was_in_peak(span))
        return;
    double part_bytes = (double)span->weight * (double)(end - start) / (double)span->size;
    uint64_t untouched_bytes =
        (uint64_t)(part_bytes * (1 - resident_share(start, end, site->kind == SITE_SHARED)));
    peak_save(site);
    site->bytes_at_peak -=
        untouched_bytes < site->bytes_at_peak ? untouched_bytes : site->bytes_at_peak;
}

void peak_note_drop(const struct sample *span, size_t bytes) {
    struct site *site = &table->sites[span->site];
    if (!was_in_peak(span))
        return;
    peak_save(site);
    site->dropped_bytes += bytes;
    if (site->dropped_bytes > site->span_bytes)
        site->dropped_bytes = site->span_bytes;
}

void peak_note_exit(void) {
    peak_look(SIZE_MAX);
    unsigned left = MAX_SPANS_AT_EXIT;
    for (uint32_t slot = table->state.pool_count[1] - 1; slot && left; slot--) {
        struct sample *span = &table->samples[POOL_SLOTS + slot];
        if (!span->address || span->size < LEAST_BYTES_AT_EXIT)
            continue;
        enum site_kind kind = table->sites[span->site].kind;
        if (kind == SITE_PYMALLOC)
            continue;
        double share =
            resident_share(span->address, span->address + span->size, kind == SITE_SHARED);
        span->resident_at_exit = (uint64_t)(share * (double)span->size) | 1;
        left--;
    }
}
