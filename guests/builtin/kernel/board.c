/* The board's simple devices: console, interrupt controllers, timer, clock and power. */
#include "kernel.h"

enum { UART_DATA = 0x3f8, UART_LSR = 0x3fd, UART_SCRATCH = 0x3ff, LSR_THR_EMPTY = 0x20 };
enum { PORT_SLEEP = 0x600, SLEEP_POWER_OFF = 0x34 };
enum { PORT_CLOCK_LOW = 0x608, PORT_CLOCK_HIGH = 0x60c };
enum { IOAPIC_SELECT = 0x00, IOAPIC_WINDOW = 0x10, IOAPIC_REDIRECTION = 0x10 };
enum {
    APIC_EOI = 0x0b0,
    APIC_SPURIOUS = 0x0f0,
    APIC_ICR = 0x300,
    APIC_ICR_DESTINATION = 0x310,
    APIC_LVT_TIMER = 0x320,
    APIC_INITIAL_COUNT = 0x380,
    APIC_DIVIDE = 0x3e0,
};
enum {
    SPURIOUS_ENABLE = 1 << 8,
    ICR_ASSERT = 1 << 14,
    ICR_SELF = 1 << 18,
    LVT_PERIODIC = 1 << 17,
    DIVIDE_BY_1 = 0xb,
};
enum { CRYSTAL_HZ = 25000000, SHORT_SLEEP_COUNTS = CRYSTAL_HZ / 100000 };

static volatile uint64_t ticks;

void board_init(void)
{
    mmio_write(APIC_BASE + APIC_SPURIOUS, SPURIOUS_ENABLE | VECTOR_SPURIOUS);
    mmio_write(APIC_BASE + APIC_DIVIDE, DIVIDE_BY_1);
}

void console_print(void *context, const char *text, size_t length)
{
    (void)context;
    for (size_t i = 0; i < length; i++) {
        while (!(inb(UART_LSR) & LSR_THR_EMPTY)) {
        }
        outb(UART_DATA, text[i]);
    }
}

uint8_t through_uart_scratch(uint8_t value)
{
    outb(UART_SCRATCH, value);
    return inb(UART_SCRATCH);
}

/* The register keeps eight bits, and matters only to an interrupt for another processor. */
uint32_t through_apic_register(uint32_t value)
{
    mmio_write(APIC_BASE + APIC_ICR_DESTINATION, value & 0xff000000);
    return mmio_read(APIC_BASE + APIC_ICR_DESTINATION) | (value & 0x00ffffff);
}

/* Edge-triggered, active high, to processor 0. */
void route_interrupt(uint32_t pin, uint8_t vector)
{
    mmio_write(IOAPIC_BASE + IOAPIC_SELECT, IOAPIC_REDIRECTION + 2 * pin + 1);
    mmio_write(IOAPIC_BASE + IOAPIC_WINDOW, 0);
    mmio_write(IOAPIC_BASE + IOAPIC_SELECT, IOAPIC_REDIRECTION + 2 * pin);
    mmio_write(IOAPIC_BASE + IOAPIC_WINDOW, vector);
}

void interrupt_self(void)
{
    mmio_write(APIC_BASE + APIC_ICR, ICR_SELF | ICR_ASSERT | VECTOR_SELF);
}

void end_of_interrupt(void)
{
    mmio_write(APIC_BASE + APIC_EOI, 0);
}

void timer_start(uint32_t hertz)
{
    mmio_write(APIC_BASE + APIC_LVT_TIMER, LVT_PERIODIC | VECTOR_TIMER);
    mmio_write(APIC_BASE + APIC_INITIAL_COUNT, CRYSTAL_HZ / hertz);
}

void timer_interrupt(void)
{
    ticks++;
    end_of_interrupt();
}

/* Called with interrupts off. */
void wait_for_tick(void)
{
    for (uint64_t before = ticks; ticks == before;)
        wait_for_interrupt();
}

/* Called with interrupts off. Counting ticks would lose those that fall within one epoch, and RDTSC
 * differs between replicas on KVM, so this reads the board's clock. That clock stands still during
 * an epoch; the short sleep starts a new one. */
uint64_t stop_timer_and_read_clock(void)
{
    mmio_write(APIC_BASE + APIC_LVT_TIMER, VECTOR_TIMER);
    mmio_write(APIC_BASE + APIC_INITIAL_COUNT, SHORT_SLEEP_COUNTS);
    wait_for_tick();

    uint32_t high, low;
    do {
        high = inl(PORT_CLOCK_HIGH);
        low = inl(PORT_CLOCK_LOW);
    } while (high != inl(PORT_CLOCK_HIGH));
    return (uint64_t)high << 32 | low;
}

void power_off(void)
{
    outb(PORT_SLEEP, SLEEP_POWER_OFF);
    for (;;)
        __asm__ volatile("cli; hlt");
}
