/* Times every holding of CPython's GIL, from a library loaded with LD_PRELOAD.
 *
 * CPython signals one condition variable whenever a thread takes the GIL and another whenever it
 * drops it, forced switches included, and both under the GIL's own mutex. That mutex therefore
 * guards the totals here. The two addresses are learned by watching one known drop and take.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <time.h>

static pthread_cond_t *dropped, *taken;
static double cpu_total, wall_total, holdings;
static __thread pthread_cond_t *last_signalled;
static __thread double cpu_since, wall_since;

static double now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

int pthread_cond_signal(pthread_cond_t *condition) {
    static int (*real)(pthread_cond_t *);
    /* On x86-64, an unversioned look-up may find an older function with another layout. */
    if (!real) real = dlvsym(RTLD_NEXT, "pthread_cond_signal", "GLIBC_2.3.2");
    if (!real) real = dlsym(RTLD_NEXT, "pthread_cond_signal");

    last_signalled = condition;
    if (condition == taken) {
        wall_since = now(CLOCK_MONOTONIC);
        cpu_since = now(CLOCK_THREAD_CPUTIME_ID);
    } else if (condition == dropped && wall_since) {
        cpu_total += now(CLOCK_THREAD_CPUTIME_ID) - cpu_since;
        wall_total += now(CLOCK_MONOTONIC) - wall_since;
        holdings += 1;
    }
    return real(condition);
}

/* Call this having just dropped the GIL. */
void learn_drop(void) { dropped = last_signalled; }

/* Call this having just taken it back. Returns whether the two were told apart. */
int learn_take(void) {
    taken = last_signalled;
    return dropped && taken && dropped != taken;
}

/* Call this without the GIL, so that the caller's last holding is counted. */
void read_totals(double out[3]) {
    out[0] = cpu_total;
    out[1] = wall_total;
    out[2] = holdings;
}
