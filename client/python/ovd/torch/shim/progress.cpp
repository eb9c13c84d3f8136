#include "progress.h"

#include <ovd.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace shim::progress
{

/* The whole seconds that the line gives. It is 0 while there is none, as in a wait's first second.
 */
static std::atomic<int> shown_s;

/* torchrun's ranks have sessions of their own, for which tcgetpgrp fails. */
static bool is_watched()
{
    const char *kind = std::getenv("TERM");
    pid_t foreground = tcgetpgrp(STDERR_FILENO);

    return isatty(STDERR_FILENO) && !(kind && !std::strcmp(kind, "dumb")) &&
           (foreground < 0 || foreground == getpgrp());
}

/* Each write covers the whole line, so ranks that wait together show as one. */
void show(const char *awaited, double waited_s)
{
    int whole_s = static_cast<int>(waited_s);

    if (!whole_s || !is_watched() || shown_s.exchange(whole_s) == whole_s)
        return;
    dprintf(STDERR_FILENO, "\rovd: waiting for the trial of %.36s (%d s)\x1b[K", awaited, whole_s);
}

void clear()
{
    if (shown_s.load(std::memory_order_relaxed) && shown_s.exchange(0))
        dprintf(STDERR_FILENO, "\r\x1b[K");
}

extern "C" OVD_API void ovd_torch_show_progress(const char *awaited, double waited_s)
{
    show(awaited, waited_s);
}

extern "C" OVD_API void ovd_torch_clear_progress(void)
{
    clear();
}

} // namespace shim::progress
