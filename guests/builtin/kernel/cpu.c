/* The processor's tables, and the dispatch of interrupts and exceptions.
 *
 * Every accessed and dirty bit is set from the start. Hardware may set them speculatively, which
 * would make the memory of two replicas differ. */
#include "kernel.h"

#define MSR_EFER 0xc0000080
#define MSR_STAR 0xc0000081
#define MSR_LSTAR 0xc0000082
#define MSR_FMASK 0xc0000084
#define MSR_KERNEL_GS_BASE 0xc0000102

enum { EFER_SCE = 1 };
enum { GATE_INTERRUPT = 0x8e00, GATE_USER = 0x6000, DESCRIPTOR_TSS = 0x89 };
enum {
    PTE_PRESENT = 1 << 0,
    PTE_WRITABLE = 1 << 1,
    PTE_USER = 1 << 2,
    PTE_UNCACHED = 3 << 3,
    PTE_ACCESSED = 1 << 5,
    PTE_DIRTY = 1 << 6,
    PTE_LARGE = 1 << 7,
    PTE_TABLE = PTE_PRESENT | PTE_WRITABLE | PTE_USER | PTE_ACCESSED,
    PTE_PAGE = PTE_TABLE | PTE_DIRTY,
    PTE_DEVICE = (PTE_PAGE & ~PTE_USER) | PTE_LARGE | PTE_UNCACHED,
};

struct gate {
    uint16_t offset_low, selector, attributes, offset_middle;
    uint64_t offset_high;
};

struct __attribute__((packed)) table_pointer {
    uint16_t limit;
    const void *base;
};

struct __attribute__((packed)) tss {
    uint32_t reserved;
    uint64_t rsp0;
    uint8_t unused[90];
    uint16_t io_map_base;
};

typedef uint64_t page_table[512] __attribute__((aligned(PAGE_BYTES)));

extern const char vector_stubs[], syscall_entry[], trap_stack_top[];

static uint64_t gdt[TSS_SELECTOR / 8 + 2] = {
    [KERNEL_CS / 8] = 0x00af9b000000ffff,
    [KERNEL_SS / 8] = 0x00cf93000000ffff,
    [USER_SS / 8] = 0x00cff3000000ffff,
    [USER_CS / 8] = 0x00affb000000ffff,
};
static struct gate idt[VECTOR_COUNT];
static struct tss tss;
static uint64_t user_rsp;
static page_table pml4, pdpt, memory_directory, device_directory, window_table;

static void load_segments(void)
{
    struct table_pointer pointer = {sizeof gdt - 1, gdt};
    __asm__ volatile("lgdt %0; pushq %1; pushq $1f; lretq\n"
                     "1: mov %2, %%ss; mov %3, %%ds; mov %3, %%es; mov %3, %%fs; mov %3, %%gs"
                     :
                     : "m"(pointer), "i"(KERNEL_CS), "r"(KERNEL_SS), "r"(0)
                     : "memory");
}

static void load_idt(void)
{
    for (size_t vector = 0; vector < VECTOR_COUNT; vector++) {
        uintptr_t stub = (uintptr_t)vector_stubs + vector * VECTOR_STUB_BYTES;
        idt[vector] = (struct gate){stub, KERNEL_CS, GATE_INTERRUPT, stub >> 16, 0};
    }
    struct table_pointer pointer = {sizeof idt - 1, idt};
    __asm__ volatile("lidt %0" : : "m"(pointer) : "memory");
}

static void load_page_tables(void)
{
    static const uintptr_t devices[] = {VIRTIO_BASE, IOAPIC_BASE, APIC_BASE};
    pml4[0] = (uintptr_t)pdpt | PTE_TABLE;
    pdpt[0] = (uintptr_t)memory_directory | PTE_TABLE;
    pdpt[VIRTIO_BASE >> 30] = (uintptr_t)device_directory | PTE_TABLE;
    memory_directory[0] = PTE_PAGE | PTE_LARGE;
    memory_directory[WINDOW_BASE >> 21] = (uintptr_t)window_table | PTE_TABLE;
    for (size_t i = 0; i < COUNT_OF(devices); i++)
        device_directory[devices[i] >> 21 & 511] = devices[i] | PTE_DEVICE;
    __asm__ volatile("mov %0, %%cr3" : : "r"(pml4) : "memory");
}

void cpu_init(void)
{
    load_segments();
    load_idt();
    load_page_tables();
}

void cpu_init_user_mode(void)
{
    tss.rsp0 = (uintptr_t)trap_stack_top;
    tss.io_map_base = sizeof tss;
    /* The guest lies below 16 MiB, so the base has no higher bits. */
    uint64_t base = (uintptr_t)&tss, limit = sizeof tss - 1;
    gdt[TSS_SELECTOR / 8] = (uint64_t)DESCRIPTOR_TSS << 40 | base << 16 | limit;
    __asm__ volatile("ltr %w0" : : "r"(TSS_SELECTOR) : "memory");
    idt[VECTOR_SOFTWARE].attributes |= GATE_USER;

    write_msr(MSR_EFER, read_msr(MSR_EFER) | EFER_SCE);
    write_msr(MSR_STAR, (uint64_t)(USER_SS - 8) << 48 | (uint64_t)KERNEL_CS << 32);
    write_msr(MSR_LSTAR, (uintptr_t)syscall_entry);
    write_msr(MSR_FMASK, RFLAGS_IF | RFLAGS_DF | RFLAGS_TF);
    write_msr(MSR_KERNEL_GS_BASE, (uintptr_t)&user_rsp);
}

void map_window_page(size_t index, void *page)
{
    window_table[index] = (uintptr_t)page | PTE_PAGE;
}

void unmap_window_page(size_t index)
{
    window_table[index] = 0;
    __asm__ volatile("invlpg (%0)" : : "r"(WINDOW_BASE + index * PAGE_BYTES) : "memory");
}

/* Called by entry.S, with interrupts off. */
void handle_trap(struct frame *frame)
{
    check_interrupt_point(frame);
    if (frame->vector == VECTOR_TIMER) {
        timer_interrupt();
    } else if (frame->vector == VECTOR_DISK) {
        scsi_interrupt();
    } else if (frame->vector != VECTOR_SPURIOUS && !handle_detour_trap(frame)) {
        struct line line;
        line_start(&line, "error: unexpected trap");
        line_decimal(&line, " ", frame->vector);
        line_hex(&line, " code=", frame->error);
        line_hex(&line, " rip=", frame->rip);
        line_hex(&line, " rflags=", frame->rflags);
        fail_with(&line);
    }
}
