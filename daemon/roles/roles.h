#pragma once

/* Runs `--role NAME`, and gives the exit status. A program that starts children must offer it. */
int roles_play(const char *name);
