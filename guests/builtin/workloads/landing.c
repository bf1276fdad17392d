/* The landing workload: a stretch of plain computation, then a detour (kernel/detours.c).
 *
 * Both have seeded lengths, so that over many epochs a boundary falls on every instruction. */
#include "workload.h"

enum { MAX_STEPS = 128, SLOTS = 32 };

const char *workload_landing(struct run *run, uint64_t first, uint64_t end)
{
    const struct platform *platform = run->platform;
    uint64_t slots[SLOTS];
    for (size_t i = 0; i < SLOTS; i++)
        slots[i] = run->checksum + i;

    for (uint64_t round = first; round < end; round++) {
        uint64_t value = next_random(&run->random);
        for (uint64_t steps = value % MAX_STEPS; steps; steps--) {
            uint64_t *slot = &slots[value % SLOTS];
            if (value & SLOTS)
                *slot ^= value;
            value = mix(value + *slot);
        }
        if (platform->detour(platform->context, next_random(&run->random), value) != value)
            return "a detour changed its value";
        add_to_checksum(run, value);
    }
    return NULL;
}
