/* Counts the threads that each stack has started and that still run. */
#include "hooks/next.h"

#include <errno.h>

enum { STARTING_THREADS = 40 };

/* Handed to the new thread without malloc: freeing there would give that thread an arena. */
static struct start {
    void *(*function)(void *);
    void *argument;
    pid_t pid;
    uint16_t site;
    bool is_python;
    bool taken;
} starts[STARTING_THREADS];

/* The frames of a daemon thread keep objects alive through Python's shutdown. */
static int python_threads;

bool python_threads_remain(void) {
    return LOAD(python_threads) > 0;
}

void threads_leave_parent(void) {
    python_threads = 0;
    for (int i = 0; i < STARTING_THREADS; i++)
        starts[i].taken = false;
}

static void thread_ended(void *argument) {
    const struct start *start = argument;
    exec_unmap_copy();
    if (start->pid != traced_pid || !tracer_enter_to_release())
        return;
    if (start->is_python && self.entered_with_calls && !python_is_shut_down())
        __atomic_fetch_sub(&python_threads, 1, __ATOMIC_RELAXED);
    if (start->site && table_lock()) {
        table->sites[start->site].blocks--;
        table_unlock();
    }
    tracer_leave();
}

static void *run_thread(void *argument) {
    struct start *slot = argument, start = *slot;
    PUBLISH(slot->taken, false);
    void *result;
    pthread_cleanup_push(thread_ended, &start);
    result = start.function(start.argument);
    pthread_cleanup_pop(1);
    return result;
}

static struct start *prepare(void *(*function)(void *), void *argument) {
    struct start *start = NULL;
    if (!tracer_enter(true))
        return NULL;
    bool is_python = python_holds((uintptr_t)function);
    __atomic_fetch_add(&python_threads, is_python, __ATOMIC_RELAXED);
    for (int i = 0; i < STARTING_THREADS && !start; i++)
        if (!__atomic_exchange_n(&starts[i].taken, true, __ATOMIC_ACQUIRE))
            start = &starts[i];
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
    struct start *start = prepare(function, argument);
    if (!start)
        return NEXT(pthread_create)(thread, attributes, function, argument);
    int error = NEXT(pthread_create)(thread, attributes, run_thread, start);
    if (error == EAGAIN) /* perhaps for want of a stack */
        refusal_note(0);
    if (error) {
        thread_ended(start);
        PUBLISH(start->taken, false);
    }
    return error;
}
