/* Code and data have pages of their own, so that a translator sees no self-modifying code. Zeroed
 * data is stored in the file, which saves the guest from clearing it. */
ENTRY(start)

PHDRS {
    text PT_LOAD FLAGS(5);
    data PT_LOAD FLAGS(6);
}

SECTIONS {
    . = 0x100000;
    .text : { *(.text .text.*) *(.rodata .rodata.*) } :text
    . = ALIGN(4096);
    .data : { *(.data .data.*) *(.bss .bss.*) *(COMMON) } :data
    . = ALIGN(4096);
    .stacks (NOLOAD) : { *(.stacks) } :data
    ASSERT(. <= 0x200000, "the guest maps only its first 2 MiB")
    /DISCARD/ : { *(.comment) *(.note .note.*) *(.eh_frame) }
}
