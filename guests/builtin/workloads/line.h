/* Builds one line of console output. Text that does not fit is cut off. */
#pragma once

#include "workload.h"

struct line {
    size_t length;
    char text[160];
};

static inline void line_char(struct line *line, char c)
{
    if (line->length < sizeof line->text)
        line->text[line->length++] = c;
}

static inline void line_text(struct line *line, const char *text)
{
    while (*text)
        line_char(line, *text++);
}

static inline void line_start(struct line *line, const char *text)
{
    line->length = 0;
    line_text(line, text);
}

static inline void line_decimal(struct line *line, const char *label, uint64_t value)
{
    char digits[20];
    size_t count = 0;
    do
        digits[count++] = '0' + value % 10;
    while (value /= 10);
    line_text(line, label);
    while (count)
        line_char(line, digits[--count]);
}

static inline void line_hex(struct line *line, const char *label, uint64_t value)
{
    line_text(line, label);
    for (int shift = 60; shift >= 0; shift -= 4)
        line_char(line, "0123456789abcdef"[value >> shift & 15]);
}

/* Ends the line as a serial terminal in raw mode needs it. */
static inline void line_print(struct line *line, const struct platform *platform)
{
    line_text(line, "\r\n");
    platform->print(platform->context, line->text, line->length);
}
