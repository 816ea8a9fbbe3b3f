/* mlockall fails if the whole address space is larger than `ulimit -l`, and fills every hole in
 * it. The table is mostly holes, so those are unmapped for the length of the call. Afterwards the
 * table is unlocked, and takes nothing of the limit. */
#include "hooks/next.h"

#include <errno.h>

bool locks_new_mappings;

EXPORT int mlockall(int flags) {
    if (flags & MCL_FUTURE)
        STORE(locks_new_mappings, true);
    if (!tracer_enter(false))
        return NEXT(mlockall)(flags);
    bool is_locked = table_lock();
    if (is_locked)
        table_unmap_holes();
    int result = NEXT(mlockall)(flags);
    if (result)
        self.saved_errno = errno;
    if (is_locked) {
        table_map_holes();
        table_unlock();
    }
    tracer_leave();
    return result;
}
