/* Hooks pthread_create to count the live threads that each call stack has started, so that a leak
 * of threads can be traced to its source. It also counts Python's threads. */
#include "hooks/next.h"

#include <errno.h>

/* A thread that is created while this many others have yet to start running goes uncounted. */
enum { MAX_STARTING_THREADS = 40 };

/* What a new thread needs from its creator. The slots are static, because a free in the new thread
 * would make glibc give that thread an arena. */
static struct thread_start {
    void *(*function)(void *);
    void *argument;
    pid_t pid; /* of the creator: after a fork, `site` is an index into another table */
    uint16_t site;
    bool is_python;
    bool is_taken;
} start_slots[MAX_STARTING_THREADS];

/* Live threads that Python started. One that ends during shutdown stays counted, since the frames
 * of a daemon thread keep their objects alive through it. */
static int python_threads;

bool python_threads_remain(void) {
    return LOAD(python_threads) > 0;
}

void threads_reset_after_fork(void) {
    python_threads = 0;
    for (int i = 0; i < MAX_STARTING_THREADS; i++)
        start_slots[i].is_taken = false;
}

/* Take a thread off the counts. `argument` is its struct thread_start. */
static void thread_ended(void *argument) {
    const struct thread_start *start = argument;
    exec_unmap_copy();
    if (start->pid != traced_pid || !tracer_enter_to_release())
        return;
    if (start->is_python && self.entered_with_syscalls && !python_is_finalizing())
        __atomic_fetch_sub(&python_threads, 1, __ATOMIC_RELAXED);
    if (start->site && table_lock()) {
        table->sites[start->site].blocks--;
        table_unlock();
    }
    tracer_leave();
}

/* The start routine of each counted thread. It releases the slot `argument` and runs the job's
 * routine, with a cleanup handler that covers pthread_exit and cancellation too. */
static void *run_thread(void *argument) {
    struct thread_start *slot = argument, start = *slot;
    PUBLISH(slot->is_taken, false);
    void *result;
    pthread_cleanup_push(thread_ended, &start);
    result = start.function(start.argument);
    pthread_cleanup_pop(1);
    return result;
}

/* Count a thread that is to run `function(argument)`, and return a slot for run_thread. Returns
 * NULL if the tracer is unavailable or no slot is free. */
static struct thread_start *prepare_start(void *(*function)(void *), void *argument) {
    struct thread_start *start = NULL;
    if (!tracer_enter(true))
        return NULL;
    bool is_python = is_python_code((uintptr_t)function);
    __atomic_fetch_add(&python_threads, is_python, __ATOMIC_RELAXED);
    for (int i = 0; i < MAX_STARTING_THREADS && !start; i++)
        if (!__atomic_exchange_n(&start_slots[i].is_taken, true, __ATOMIC_ACQUIRE))
            start = &start_slots[i];
    if (start) {
        start->function = function;
        start->argument = argument;
        start->pid = traced_pid;
        start->site = site_count_current(SITE_THREAD);
        start->is_python = is_python;
    }
    tracer_leave();
    return start;
}

EXPORT int pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                          void *(*function)(void *), void *argument) {
    struct thread_start *start = prepare_start(function, argument);
    if (!start)
        return NEXT(pthread_create)(thread, attributes, function, argument);
    int error = NEXT(pthread_create)(thread, attributes, run_thread, start);
    if (error == EAGAIN) /* perhaps for want of a stack */
        refusal_note(0);
    if (error) {
        thread_ended(start);
        PUBLISH(start->is_taken, false);
    }
    return error;
}
