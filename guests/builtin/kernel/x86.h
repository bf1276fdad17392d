/* Constants of the processor and of the guest's own tables, shared with the assembly. */
#pragma once

/* SYSCALL and SYSRET dictate the order. */
#define KERNEL_CS 0x08
#define KERNEL_SS 0x10
#define USER_SS 0x1b
#define USER_CS 0x23
#define TSS_SELECTOR 0x28

#define VECTOR_INVALID_OPCODE 6
#define VECTOR_PAGE_FAULT 14
#define VECTOR_TIMER 32
#define VECTOR_DISK 33
#define VECTOR_SOFTWARE 34
#define VECTOR_SPURIOUS 47
#define VECTOR_SELF 48
#define VECTOR_COUNT 49
#define VECTOR_STUB_BYTES 16

#define RFLAGS_FIXED 0x002
#define RFLAGS_TF 0x100
#define RFLAGS_IF 0x200
#define RFLAGS_DF 0x400
#define RFLAGS_ARITHMETIC 0x8d5

#define SYSCALL_EXIT 0
#define SYSCALL_INVERT 1

#ifndef __ASSEMBLER__
#include <stdint.h>

static inline void outb(uint16_t port, uint8_t value)
{
    __asm__ volatile("outb %0, %1" : : "a"(value), "d"(port));
}

static inline uint8_t inb(uint16_t port)
{
    uint8_t value;
    __asm__ volatile("inb %1, %0" : "=a"(value) : "d"(port));
    return value;
}

static inline uint32_t inl(uint16_t port)
{
    uint32_t value;
    __asm__ volatile("inl %1, %0" : "=a"(value) : "d"(port));
    return value;
}

/* Always a plain MOV, which every hypervisor can decode. Memory accesses stay on their side. */
static inline uint32_t mmio_read(uintptr_t address)
{
    uint32_t value;
    __asm__ volatile("movl (%1), %0" : "=r"(value) : "r"(address) : "memory");
    return value;
}

static inline void mmio_write(uintptr_t address, uint32_t value)
{
    __asm__ volatile("movl %0, (%1)" : : "r"(value), "r"(address) : "memory");
}

static inline uint64_t read_msr(uint32_t index)
{
    uint32_t low, high;
    __asm__ volatile("rdmsr" : "=a"(low), "=d"(high) : "c"(index));
    return (uint64_t)high << 32 | low;
}

static inline void write_msr(uint32_t index, uint64_t value)
{
    __asm__ volatile("wrmsr" : : "c"(index), "a"((uint32_t)value), "d"((uint32_t)(value >> 32)));
}

static inline void disable_interrupts(void)
{
    __asm__ volatile("cli" : : : "memory");
}

static inline void enable_interrupts(void)
{
    __asm__ volatile("sti" : : : "memory");
}

/* Called with interrupts off. The shadow of STI keeps one from slipping in before the HLT. */
static inline void wait_for_interrupt(void)
{
    __asm__ volatile("sti; hlt; cli" : : : "memory");
}
#endif
