/* The whole terminal, for a view that is drawn again and again. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* screen_close puts the terminal back as it was. */
void screen_open(void);
void screen_close(void);

/* Begins a picture, and gives the lines that it may have. */
int screen_clear(void);

/* Shows it for a while. False if the user wants to leave, by q or by a signal. */
bool screen_show(uint64_t ms);
