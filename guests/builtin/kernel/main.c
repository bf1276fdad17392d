/* The built-in guest: reads a job from the command line, runs it, reports and powers off. */
#include "kernel.h"

enum { BOOT_PARAMS_CMD_LINE_PTR = 0x228 };
enum { DEFAULT_ROUNDS = 200, DEFAULT_SEED = 1 };
/* The landing workload wants interrupts in many places, and short waits in HLT. */
enum { TICK_HZ = 100, LANDING_TICK_HZ = 1000 };

static const struct platform platform = {
    .print = console_print,
    .read = scsi_read,
    .write = scsi_write,
    .flush = scsi_flush,
    .detour = take_detour,
};

/* The compiler may call these even in freestanding code. */
void *memset(void *start, int value, size_t length)
{
    void *to = start;
    __asm__ volatile("rep stosb" : "+D"(to), "+c"(length) : "a"(value) : "memory");
    return start;
}

void *memcpy(void *start, const void *from, size_t length)
{
    void *to = start;
    __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length) : : "memory");
    return start;
}

static _Noreturn void report(bool ok, uint64_t checksum, uint64_t nanos)
{
    struct line line;
    line_start(&line, ok ? "report ok=true" : "report ok=false");
    line_hex(&line, " checksum=", checksum);
    line_decimal(&line, " retries=", scsi_retries);
    line_decimal(&line, " nanos=", nanos);
    line_print(&line, &platform);
    power_off();
}

void fail_with(struct line *line)
{
    disable_interrupts();
    line_print(line, &platform);
    report(false, 0, 0);
}

void fail(const char *message)
{
    struct line line;
    line_start(&line, "error: ");
    line_text(&line, message);
    fail_with(&line);
}

static bool ends_word(char c)
{
    return (unsigned char)c <= ' ';
}

/* The rest of `text` if it starts with `prefix`, else NULL. */
static const char *after(const char *text, const char *prefix)
{
    while (*prefix)
        if (*text++ != *prefix++)
            return NULL;
    return text;
}

static uint64_t parse_workload(const char *text)
{
    for (uint64_t workload = 0; workload < WORKLOAD_COUNT; workload++) {
        const char *rest = after(text, workload_names[workload]);
        if (rest && ends_word(*rest))
            return workload;
    }
    fail("workload= must be cpu, read, write or landing");
}

static uint64_t parse_number(const char *text)
{
    uint64_t number = 0;
    do {
        unsigned digit = *text++ - '0';
        if (digit > 9 || __builtin_mul_overflow(number, 10, &number) ||
            __builtin_add_overflow(number, digit, &number))
            fail("rounds= and seed= must be decimal numbers of at most 64 bits");
    } while (!ends_word(*text));
    return number;
}

/* Other words are ignored, since the monitor adds some for Linux. */
static struct job parse_job(const char *text)
{
    struct job job = {WORKLOAD_CPU, DEFAULT_ROUNDS, DEFAULT_SEED};
    while (text && *text) {
        const char *value;
        if ((value = after(text, "workload=")))
            job.workload = parse_workload(value);
        else if ((value = after(text, "rounds=")))
            job.rounds = parse_number(value);
        else if ((value = after(text, "seed=")))
            job.seed = parse_number(value);
        while (!ends_word(*text))
            text++;
        text += *text != 0;
    }
    return job;
}

_Noreturn void kernel_main(const uint8_t *boot_params)
{
    /* The command line may lie outside the memory that cpu_init leaves mapped. */
    uintptr_t command_line = *(const uint32_t *)(boot_params + BOOT_PARAMS_CMD_LINE_PTR);
    struct job job = parse_job((const char *)command_line);

    cpu_init();
    board_init();
    if (job.workload == WORKLOAD_READ || job.workload == WORKLOAD_WRITE)
        scsi_init();
    if (job.workload == WORKLOAD_LANDING)
        cpu_init_user_mode();

    disable_interrupts();
    uint64_t started = stop_timer_and_read_clock(), checksum;
    timer_start(job.workload == WORKLOAD_LANDING ? LANDING_TICK_HZ : TICK_HZ);
    enable_interrupts();
    bool ok = workload_run(&job, &platform, &checksum);
    disable_interrupts();
    report(ok, checksum, stop_timer_and_read_clock() - started);
}
