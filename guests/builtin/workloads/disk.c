/* The read and write workloads: random 8 KiB blocks, one request at a time.
 *
 * A block holds an arithmetic sequence. That is cheap enough to make and to check, word by word,
 * for a guest that is run by single steps. */
#include "workload.h"

enum { WRITES_PER_FLUSH = 16 };

static uint64_t first_word(uint64_t seed, uint64_t number, uint64_t version)
{
    return mix(mix(seed) + version * DISK_BLOCKS + number);
}

void workload_fill_block(struct block *block, uint64_t seed, uint64_t number, uint64_t version)
{
    uint64_t word = first_word(seed, number, version), step = mix(word) | 1;
#pragma GCC unroll 32
    for (size_t i = 0; i < BLOCK_WORDS; i++, word += step)
        block->words[i] = word;
}

static const char *read_and_check(struct run *run, uint64_t number, uint64_t version)
{
    uint64_t word = first_word(run->seed, number, version), step = mix(word) | 1;
    struct block block;
    /* The buffer may still hold this very block, which would hide a read that did nothing. */
    block.words[0] = ~word;
    if (!run->platform->read(run->platform->context, number, &block))
        return "a read failed";
#pragma GCC unroll 32
    for (size_t i = 0; i < BLOCK_WORDS; i++, word += step)
        if (block.words[i] != word)
            return "a block has the wrong contents";
    add_to_checksum(run, block.words[BLOCK_WORDS - 1]);
    return NULL;
}

const char *workload_read(struct run *run, uint64_t first, uint64_t end)
{
    const char *failure = NULL;
    for (uint64_t round = first; round < end && !failure; round++)
        failure = read_and_check(run, next_random(&run->random) % DISK_BLOCKS, 0);
    return failure;
}

/* Each stage ends by reading back the first block that it wrote. The host checks all of them. */
const char *workload_write(struct run *run, uint64_t first, uint64_t end)
{
    const struct platform *platform = run->platform;
    uint64_t watched = 0, watched_version = 0;
    struct block block;

    for (uint64_t round = first; round < end; round++) {
        uint64_t number = next_random(&run->random) % DISK_BLOCKS, version = round + 1;
        if (round == first || number == watched)
            watched = number, watched_version = version;
        workload_fill_block(&block, run->seed, number, version);
        if (!platform->write(platform->context, number, &block))
            return "a write failed";
        if (version % WRITES_PER_FLUSH == 0 && !platform->flush(platform->context))
            return "a flush failed";
        add_to_checksum(run, block.words[BLOCK_WORDS - 1]);
    }
    return read_and_check(run, watched, watched_version);
}
