// The clock, and a lock with a condition. All that depends on the operating system is here.
#pragma once

#include <math.h>
#include <pthread.h>
#include <time.h>

typedef pthread_mutex_t Lock;
typedef pthread_cond_t Condition;

static inline double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static inline void make_lock(Lock *it) { pthread_mutex_init(it, NULL); }
static inline void make_condition(Condition *it) { pthread_cond_init(it, NULL); }
static inline void unlock(Lock *it) { pthread_mutex_unlock(it); }
static inline void wake_all(Condition *it) { pthread_cond_broadcast(it); }

static inline void relax(void) {
#if defined(__x86_64__) || defined(__i386__)
    __builtin_ia32_pause();
#endif
}

// Locks are held briefly, and a thread that sleeps on one takes tens of microseconds to wake.
static inline void lock(Lock *it) {
    for (int tries = 0; tries < 200; tries++) {
        if (pthread_mutex_trylock(it) == 0) return;
        relax();
    }
    pthread_mutex_lock(it);
}

static inline void sleep_on(Condition *condition, Lock *held, double seconds) {
    if (seconds > 1e6) {
        pthread_cond_wait(condition, held);
        return;
    }
    struct timespec until;
    clock_gettime(CLOCK_REALTIME, &until);
    long long nanoseconds = until.tv_nsec + (long long)(seconds * 1e9);
    until.tv_sec += (time_t)(nanoseconds / 1000000000);
    until.tv_nsec = (long)(nanoseconds % 1000000000);
    pthread_cond_timedwait(condition, held, &until);
}
