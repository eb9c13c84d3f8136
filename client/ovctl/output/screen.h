/* Full-screen output, for `ovctl top`. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* screen_close puts the terminal back as it was. */
void screen_open(void);
void screen_close(void);

/* Begins a new frame, and returns how many lines it may have. */
int screen_clear(void);

/* Shows the frame for `ms`. False if the user wants to leave, by q or by a signal. */
bool screen_show(uint64_t ms);
