/* What the parts of the built-in guest offer each other. */
#pragma once

#include "../workloads/line.h"
#include "x86.h"

#define APIC_BASE 0xfee00000ul
#define IOAPIC_BASE 0xfec00000ul
#define VIRTIO_BASE 0xd0000000ul

enum { PAGE_BYTES = 4096 };

/* As entry.S lays it out. */
struct frame {
    uint64_t r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax;
    uint64_t vector, error, rip, cs, rflags, rsp, ss;
};

/* main.c */
_Noreturn void fail(const char *message);
_Noreturn void fail_with(struct line *line);

/* cpu.c. The window is a run of pages that are mapped only on demand. */
#define WINDOW_BASE 0x200000ul
enum { WINDOW_PAGES = 4 };
void cpu_init(void);
void cpu_init_user_mode(void);
void map_window_page(size_t index, void *page);
void unmap_window_page(size_t index);

/* board.c */
void board_init(void);
void console_print(void *context, const char *text, size_t length);
uint8_t through_uart_scratch(uint8_t value);
uint32_t through_apic_register(uint32_t value);
void route_interrupt(uint32_t pin, uint8_t vector);
void interrupt_self(void);
void end_of_interrupt(void);
void timer_start(uint32_t hertz);
void timer_interrupt(void);
void wait_for_tick(void);
uint64_t stop_timer_and_read_clock(void);
_Noreturn void power_off(void);

/* scsi.c */
extern uint64_t scsi_retries;
void scsi_init(void);
void scsi_interrupt(void);
bool scsi_read(void *context, uint64_t number, struct block *block);
bool scsi_write(void *context, uint64_t number, const struct block *block);
bool scsi_flush(void *context);

/* detours.c */
uint64_t take_detour(void *context, uint64_t choice, uint64_t value);
void check_interrupt_point(const struct frame *frame);
bool handle_detour_trap(struct frame *frame);
