/* The workloads, which are compiled twice: into the built-in guest, and for the host.
 *
 * They keep no global state and reach the outside only through `struct platform`. What they print
 * and their checksum depend on the job alone. src/host.rs mirrors these declarations. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define COUNT_OF(array) (sizeof(array) / sizeof((array)[0]))

enum { BLOCK_BYTES = 8192, BLOCK_WORDS = BLOCK_BYTES / 8, DISK_BLOCKS = 1024 };

enum workload { WORKLOAD_CPU, WORKLOAD_READ, WORKLOAD_WRITE, WORKLOAD_LANDING, WORKLOAD_COUNT };

struct job {
    uint64_t workload;
    uint64_t rounds;
    uint64_t seed;
};

/* Aligned for O_DIRECT. */
struct block {
    _Alignas(4096) uint64_t words[BLOCK_WORDS];
};

struct platform {
    void *context;
    void (*print)(void *context, const char *text, size_t length);
    bool (*read)(void *context, uint64_t number, struct block *block);
    bool (*write)(void *context, uint64_t number, const struct block *block);
    bool (*flush)(void *context);
    /* Carries `value` along a privileged path that `choice` selects, and returns it unchanged. */
    uint64_t (*detour)(void *context, uint64_t choice, uint64_t value);
};

/* Returns whether every check passed. */
bool workload_run(const struct job *job, const struct platform *platform, uint64_t *checksum);

/* The contents of a block: version 0 on a fresh disk, version n + 1 as written in round n. */
void workload_fill_block(struct block *block, uint64_t seed, uint64_t number, uint64_t version);

extern const char *const workload_names[WORKLOAD_COUNT];

/* A job under way. */
struct run {
    const struct platform *platform;
    uint64_t seed;
    uint64_t random;
    uint64_t checksum;
};

/* Each runs the rounds from `first` up to `end`, and returns NULL or what went wrong. */
const char *workload_cpu(struct run *run, uint64_t first, uint64_t end);
const char *workload_read(struct run *run, uint64_t first, uint64_t end);
const char *workload_write(struct run *run, uint64_t first, uint64_t end);
const char *workload_landing(struct run *run, uint64_t first, uint64_t end);

/* The finalizer of SplitMix64. */
static inline uint64_t mix(uint64_t value)
{
    value = (value ^ value >> 30) * 0xbf58476d1ce4e5b9;
    value = (value ^ value >> 27) * 0x94d049bb133111eb;
    return value ^ value >> 31;
}

static inline uint64_t next_random(uint64_t *state)
{
    return mix(*state += 0x9e3779b97f4a7c15);
}

static inline void add_to_checksum(struct run *run, uint64_t value)
{
    run->checksum = mix(run->checksum + value);
}
