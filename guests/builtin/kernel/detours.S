/* The detours whose exact instructions matter. detours.c describes what each must do. */
#include "x86.h"

#define FUNCTION(name) .globl name; name

    .text

/* (value, count): counts up and down again, each step in the shadow of STI or of MOV SS. */
FUNCTION(through_shadows):
    mov %rdi, %rax
    mov %ss, %edx
1:  cli
    sti
FUNCTION(in_sti_shadow):
    inc %rax
    mov %edx, %ss
FUNCTION(in_mov_ss_shadow):
    dec %rax
    dec %rsi
    jnz 1b
    ret

/* Called with interrupts off and one waiting, which must come exactly at the inner label. */
FUNCTION(open_with_sti):
    sti
    nop
FUNCTION(opened_by_sti):
    nop
    ret

FUNCTION(open_with_popf):
    pushq $(RFLAGS_FIXED | RFLAGS_IF)
    popf
FUNCTION(opened_by_popf):
    nop
    ret

/* (flags): loads the flags with POPF, and returns what PUSHF then stores. */
FUNCTION(flags_after_popf):
    push %rdi
    popf
    pushf
    pop %rax
    cld
    ret

/* (flags): the same with IRET, within the current ring. */
FUNCTION(flags_after_iret):
    mov %rsp, %rdx
    mov %ss, %eax
    push %rax
    push %rdx
    push %rdi
    mov %cs, %eax
    push %rax
    push $1f
    iretq
1:  pushf
    pop %rax
    cld
    ret

/* (flags): the same through SYSCALL, which saves them in R11, and SYSRET. Ring 3 only. */
FUNCTION(flags_after_syscall):
    mov $SYSCALL_INVERT, %eax
    push %rdi
    popf
    syscall
    pushf
    cld
    not %rax
    sub %rdi, %rax /* Zero, if the call worked. */
    pop %rdx
    or %rdx, %rax
    ret

/* (value): the handlers of INT and of UD2 each invert RAX. */
FUNCTION(through_traps):
    mov %rdi, %rax
    int $VECTOR_SOFTWARE
FUNCTION(expected_ud2):
    ud2
    ret

/* Returns the immediate operand, which detours.c overwrites. It has a page to itself. */
    .data
    .balign 4096
FUNCTION(patched_function):
    movabs $0x0123456789abcdef, %rax
    .globl patched_operand
    .set patched_operand, . - 8
    ret
    .balign 4096

    .section .note.GNU-stack, "", @progbits
