/* Preloaded, it makes a read fail as one of /dev/kmsg does after an overrun, wherever the data says OVERRUN. */
#define _GNU_SOURCE
#include <errno.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

ssize_t read(int fd, void *buffer, size_t size) {
    ssize_t got = syscall(SYS_read, fd, buffer, size);
    if (got != 7 || memcmp(buffer, "OVERRUN", 7) != 0) return got;
    errno = EPIPE;
    return -1;
}
