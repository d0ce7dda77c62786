/* Plays torch's caching allocator: a library that calls hipMalloc through an import slot. */
#include <stddef.h>

int hipMalloc(void **out, size_t size);

void *allocate(size_t size) {
    void *address;
    return hipMalloc(&address, size) ? NULL : address;
}
