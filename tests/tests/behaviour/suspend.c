/* Preloaded into a worker: CLOCK_MONOTONIC leaves out as many milliseconds as the file
 * SUSPENDED_FOR says, as it leaves out the time for which a machine was suspended. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <stdlib.h>
#include <time.h>
#include <unistd.h>

static long long suspended_millis(void) {
    char digits[32] = {0};
    int file = open(getenv("SUSPENDED_FOR"), O_RDONLY);
    if (file < 0 || read(file, digits, sizeof digits - 1) < 0) abort();
    close(file);
    return atoll(digits);
}

int clock_gettime(clockid_t clock, struct timespec *time) {
    int (*real)(clockid_t, struct timespec *) = dlsym(RTLD_NEXT, "clock_gettime");
    if (clock != CLOCK_MONOTONIC) return real(clock, time);
    long long hidden;
    /* A freeze between the readings would make the clock jump. */
    do {
        hidden = suspended_millis();
        if (real(clock, time) != 0) return -1;
    } while (hidden != suspended_millis());
    long long nanos = time->tv_sec * 1000000000LL + time->tv_nsec - hidden * 1000000;
    time->tv_sec = nanos / 1000000000;
    time->tv_nsec = nanos % 1000000000;
    return 0;
}
