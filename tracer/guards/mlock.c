/* Hooks mlockall, so that the tracer's table neither makes it fail nor uses up the job's limit.
 *
 * mlockall fails if the whole address space is larger than `ulimit -l`, and populates every page of
 * it. The table is a sparse file that is mostly holes, so those are unmapped for the length of the
 * call. Afterwards the table is munlocked, and takes nothing of the limit. */
#include "hooks/next.h"

#include <errno.h>

bool locks_new_mappings;

EXPORT int mlockall(int flags) {
    if (flags & MCL_FUTURE)
        STORE(locks_new_mappings, true);
    if (!tracer_enter(false))
        return NEXT(mlockall)(flags);
    bool has_table_lock = table_lock();
    if (has_table_lock)
        table_unmap_holes();
    int result = NEXT(mlockall)(flags);
    if (result)
        self.saved_errno = errno; /* tracer_leave hands this to the job */
    if (has_table_lock) {
        table_map_holes();
        table_unlock();
    }
    tracer_leave();
    return result;
}
