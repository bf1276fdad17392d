/* The landing workload's detours: the instructions at which an epoch is hardest to end exactly.
 *
 * A detour takes random bits and a value, and returns the value if the processor did all that it
 * should. A trap flag left by single steps, an interrupt in a shadow, or an instruction that was
 * skipped or repeated changes the result, or fails the job at once. */
#include "kernel.h"

/* A round is about 1,800 instructions, so the guest halts about every 450,000. */
enum { ROUNDS_PER_HALT = 256 };
enum { MAX_SHADOWS = 16, MAX_USER_DETOURS = 4, MAX_USER_STEPS = 64, UD2_BYTES = 2 };
enum { WINDOW_BYTES = WINDOW_PAGES * PAGE_BYTES, MAX_STRING_BYTES = WINDOW_BYTES / 2 };
enum { FAULT_PROTECTION = 1 };

typedef uint64_t detour(uint64_t choice, uint64_t value);
typedef uint64_t unaligned_word __attribute__((aligned(1), may_alias));

/* entry.S and detours.S */
uint64_t run_in_user_mode(uint64_t choice, uint64_t value, detour *function);
uint64_t through_shadows(uint64_t value, uint64_t count);
void open_with_sti(void), open_with_popf(void);
uint64_t flags_after_popf(uint64_t flags), flags_after_iret(uint64_t flags);
uint64_t flags_after_syscall(uint64_t flags), through_traps(uint64_t value);
uint64_t patched_function(void);
extern volatile unaligned_word patched_operand;
extern const char in_sti_shadow[], in_mov_ss_shadow[], expected_ud2[];
extern const char opened_by_sti[], opened_by_popf[];

static _Alignas(PAGE_BYTES) uint8_t window_memory[WINDOW_PAGES][PAGE_BYTES];
static _Alignas(PAGE_BYTES) uint8_t string_source[MAX_STRING_BYTES];
/* A bit for each page of the window that is unmapped. */
static volatile uint32_t absent_pages = (1 << WINDOW_PAGES) - 1;
static volatile uintptr_t self_interrupt_rip;

/* These run in either ring. Ring 3 has no console, so they show a failure in their result. */

static uint64_t random_flags(uint64_t choice)
{
    return (choice & (RFLAGS_ARITHMETIC | RFLAGS_DF)) | RFLAGS_FIXED | RFLAGS_IF;
}

static uint64_t popf_and_pushf(uint64_t choice, uint64_t value)
{
    return value ^ random_flags(choice) ^ flags_after_popf(random_flags(choice));
}

static uint64_t iret(uint64_t choice, uint64_t value)
{
    return value ^ random_flags(choice) ^ flags_after_iret(random_flags(choice));
}

static uint64_t traps(uint64_t choice, uint64_t value)
{
    return through_traps(value ^ choice) ^ choice;
}

/* A store that straddles two pages, of which both, one or neither may be absent. */
static uint64_t straddle(uint64_t choice, uint64_t value)
{
    size_t page = 1 + choice % (WINDOW_PAGES - 1), before = 1 + (choice >> 8) % 7;
    volatile unaligned_word *word = (void *)(WINDOW_BASE + page * PAGE_BYTES - before);
    *word = value;
    return absent_pages >> (page - 1) & 3 ? ~value : *word;
}

/* Fills a string, copies it into the window, where it may fault midway, and compares the two. */
static uint64_t strings(uint64_t choice, uint64_t value)
{
    /* Mostly short, but now and then over two pages. */
    size_t words = 1 + (choice % (MAX_STRING_BYTES / 8) >> (choice >> 16) % 8), bytes = words * 8;
    uint8_t *copy = (uint8_t *)WINDOW_BASE + (choice >> 24) % (WINDOW_BYTES - MAX_STRING_BYTES);
    void *to = string_source, *from;
    size_t left = words;
    __asm__ volatile("rep stosq" : "+D"(to), "+c"(left) : "a"(value) : "memory");

    if (choice >> 40 & 3) {
        to = copy, from = string_source, left = bytes;
        __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(left) : : "memory");
    } else {
        to = copy + bytes - 8, from = string_source + bytes - 8, left = words;
        __asm__ volatile("std; rep movsq; cld" : "+D"(to), "+S"(from), "+c"(left) : : "memory");
    }

    /* The comparison must stop at this word. */
    size_t planted = (choice >> 44) % words;
    string_source[planted * 8] ^= 1;
    to = copy, from = string_source, left = words;
    __asm__ volatile("repe cmpsq" : "+D"(to), "+S"(from), "+c"(left) : : "memory", "cc");
    return left == words - planted - 1 ? *(unaligned_word *)(copy + bytes - 8) : ~value;
}

/* Ring 3. */

static uint64_t system_call(uint64_t choice, uint64_t value)
{
    return value ^ random_flags(choice) ^ flags_after_syscall(random_flags(choice));
}

static uint64_t user_main(uint64_t choice, uint64_t value)
{
    static detour *const detours[] = {
        system_call, system_call, system_call, popf_and_pushf, iret, traps, straddle, strings,
    };
    for (uint64_t count = 1 + choice % MAX_USER_DETOURS; count; count--) {
        for (uint64_t steps = 1 + (choice >> 8) % MAX_USER_STEPS; steps; steps--)
            choice = mix(choice + steps);
        value = detours[choice % COUNT_OF(detours)](mix(choice), value);
    }
    return value;
}

/* Ring 0. */

static uint64_t user_mode(uint64_t choice, uint64_t value)
{
    return run_in_user_mode(choice, value, user_main);
}

static uint64_t shadows(uint64_t choice, uint64_t value)
{
    return through_shadows(value, 1 + choice % MAX_SHADOWS);
}

static uint64_t waiting_interrupt(uint64_t choice, uint64_t value)
{
    disable_interrupts();
    self_interrupt_rip = 0;
    interrupt_self();
    (choice & 1 ? open_with_sti : open_with_popf)();
    return value ^ self_interrupt_rip ^ (uintptr_t)(choice & 1 ? opened_by_sti : opened_by_popf);
}

static uint64_t port_io(uint64_t choice, uint64_t value)
{
    return value ^ (uint8_t)choice ^ through_uart_scratch(choice);
}

static uint64_t memory_mapped_io(uint64_t choice, uint64_t value)
{
    return value ^ (uint32_t)choice ^ through_apic_register(choice);
}

static uint64_t patched_code(uint64_t choice, uint64_t value)
{
    patched_operand = value ^ choice;
    return patched_function() ^ choice;
}

uint64_t take_detour(void *context, uint64_t choice, uint64_t value)
{
    static const struct {
        detour *take;
        const char *failure;
    } detours[] = {
        {user_mode, "a detour through ring 3 went wrong"},
        {user_mode, "a detour through ring 3 went wrong"},
        {user_mode, "a detour through ring 3 went wrong"},
        {popf_and_pushf, "PUSHF did not store what POPF loaded"},
        {iret, "PUSHF did not store what IRET loaded"},
        {traps, "INT or UD2 did not trap exactly once"},
        {straddle, "a store across two pages went wrong"},
        {strings, "a REP string instruction went wrong"},
        {shadows, "an instruction in a shadow did not run exactly once"},
        {waiting_interrupt, "a waiting interrupt came at the wrong instruction"},
        {port_io, "a port did not keep its value"},
        {memory_mapped_io, "a memory-mapped register did not keep its value"},
        {patched_code, "modified code ran in its old form"},
    };
    (void)context;

    if (choice % ROUNDS_PER_HALT == 0) {
        disable_interrupts();
        wait_for_tick();
        enable_interrupts();
    }
    size_t page = (choice >> 8) % WINDOW_PAGES;
    unmap_window_page(page);
    absent_pages |= 1 << page;

    size_t index = (choice >> 16) % COUNT_OF(detours);
    uint64_t result = detours[index].take(mix(choice), value);
    if (result != value)
        fail(detours[index].failure);
    return result;
}

void check_interrupt_point(const struct frame *frame)
{
    if (frame->rflags & RFLAGS_TF)
        fail("the trap flag leaked into an interrupt frame");
    if (frame->rip == (uintptr_t)in_sti_shadow || frame->rip == (uintptr_t)in_mov_ss_shadow)
        fail("an interrupt came in the shadow of STI or MOV SS");
}

static bool handle_page_fault(const struct frame *frame)
{
    uintptr_t address;
    __asm__ volatile("mov %%cr2, %0" : "=r"(address));
    size_t page = (address - WINDOW_BASE) / PAGE_BYTES;
    if (page >= WINDOW_PAGES || !(absent_pages >> page & 1) || frame->error & FAULT_PROTECTION)
        return false;
    absent_pages &= ~(1 << page);
    /* In reverse order, so that neighbours in the window are not neighbours in memory. */
    map_window_page(page, window_memory[WINDOW_PAGES - 1 - page]);
    return true;
}

bool handle_detour_trap(struct frame *frame)
{
    switch (frame->vector) {
    case VECTOR_PAGE_FAULT:
        return handle_page_fault(frame);
    case VECTOR_INVALID_OPCODE:
        if (frame->rip != (uintptr_t)expected_ud2)
            return false;
        frame->rip += UD2_BYTES;
        frame->rax = ~frame->rax;
        return true;
    case VECTOR_SELF:
        self_interrupt_rip = frame->rip;
        end_of_interrupt();
        return true;
    case VECTOR_SOFTWARE:
        frame->rax = ~frame->rax;
        return true;
    default:
        return false;
    }
}
