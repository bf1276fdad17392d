/* Every way into the kernel: the boot entry, interrupts and exceptions, and system calls. */
#include "x86.h"

    .text

/* Linux's 64-bit boot protocol: long mode, interrupts off, RSI points to boot_params. */
    .globl start
start:
    mov $kernel_stack_top, %esp
    mov %rsi, %rdi
    call kernel_main

/* One stub for each vector, which completes a `struct frame`. */
    .balign VECTOR_STUB_BYTES
    .globl vector_stubs
vector_stubs:
    .set vector, 0
    .rept VECTOR_COUNT
    .balign VECTOR_STUB_BYTES
    .if (vector != 8) && (vector < 10 || vector > 14) && (vector != 17)
    push $0 /* The processor pushes no error code for this vector. */
    .endif
    push $vector
    jmp save_and_handle
    .set vector, vector + 1
    .endr

save_and_handle:
    .irp register, rax, rcx, rdx, rsi, rdi, r8, r9, r10, r11
    push %\register
    .endr
    cld
    mov %rsp, %rdi
    call handle_trap
    .irp register, r11, r10, r9, r8, rdi, rsi, rdx, rcx, rax
    pop %\register
    .endr
    add $16, %rsp
    iretq

/* (choice, value, function): calls function(choice, value) in ring 3, and returns its result. */
    .globl run_in_user_mode
run_in_user_mode:
    mov %rsp, resume_rsp
    push $USER_SS
    push $user_stack_top
    push $(RFLAGS_FIXED | RFLAGS_IF)
    push $USER_CS
    push $1f
    iretq
1:  call *%rdx
    mov %rax, %rdi
    mov $SYSCALL_EXIT, %eax
    syscall

/* RAX is the call's number and RDI its argument. Interrupts are off on entry. */
    .globl syscall_entry
syscall_entry:
    swapgs
    mov %rsp, %gs:0
    cmp $SYSCALL_EXIT, %eax
    je 1f
    mov $trap_stack_top, %esp
    pushq %gs:0
    swapgs
    sti
    mov %rdi, %rax
    not %rax
    cli
    pop %rsp
    sysretq
1:  swapgs
    mov resume_rsp, %rsp
    mov %rdi, %rax
    sti
    ret

    .data
    .balign 8
resume_rsp:
    .quad 0

    .section .stacks, "aw", @nobits
    .balign 4096
    .skip 64 * 1024
kernel_stack_top:
    .skip 16 * 1024
user_stack_top:
    .skip 16 * 1024
    .globl trap_stack_top
trap_stack_top:

    .section .note.GNU-stack, "", @progbits
