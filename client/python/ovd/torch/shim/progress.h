/* A line on the terminal that says what the job is waiting for, and for how long it has. */
#pragma once

namespace shim::progress
{

/* Call this now and then during a wait. It shows nothing unless stderr is the job's terminal. */
void show(const char *awaited, double waited_s);

/* Erases the line, if there is one. */
void clear();

} // namespace shim::progress
