/* Runs a job in stages, with a progress line after each. */
#include "workload.h"

#include "line.h"

enum { MAX_STAGES = 20 };

const char *const workload_names[WORKLOAD_COUNT] = {"cpu", "read", "write", "landing"};

static const char *(*const stages[WORKLOAD_COUNT])(struct run *, uint64_t, uint64_t) = {
    workload_cpu,
    workload_read,
    workload_write,
    workload_landing,
};

bool workload_run(const struct job *job, const struct platform *platform, uint64_t *checksum)
{
    struct run run = {platform, job->seed, mix(job->seed), job->seed + job->workload};
    uint64_t stage_rounds = job->rounds / MAX_STAGES + (job->rounds % MAX_STAGES != 0);
    const char *failure = NULL;

    for (uint64_t done = 0; done < job->rounds && !failure;) {
        uint64_t end = job->rounds - done < stage_rounds ? job->rounds : done + stage_rounds;
        failure = stages[job->workload](&run, done, end);
        done = end;

        struct line line;
        if (failure) {
            line_start(&line, "error: ");
            line_text(&line, failure);
        } else {
            line_start(&line, workload_names[job->workload]);
            line_decimal(&line, " ", done);
            line_decimal(&line, "/", job->rounds);
            line_hex(&line, " ", run.checksum);
        }
        line_print(&line, platform);
    }
    *checksum = run.checksum;
    return !failure;
}
