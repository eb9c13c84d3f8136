#include "client/ovctl/output/screen.h"

#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <termios.h>
#include <unistd.h>

#define DEFAULT_LINES 24
#define MAX_WAIT_MS 86400000

static struct termios saved_termios;
static bool has_keyboard;
static volatile sig_atomic_t leaving;

static void on_signal(int number)
{
    leaving |= number != SIGWINCH;
}

void screen_open(void)
{
    static const int SIGNALS[] = {SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGWINCH, 0};
    static char frame[1 << 16];

    for (const int *number = SIGNALS; *number; number++)
        signal(*number, on_signal);
    /* Ctrl-Z would leave the shell on the alternate screen. */
    signal(SIGTSTP, SIG_IGN);
    has_keyboard = tcgetattr(STDIN_FILENO, &saved_termios) == 0;
    if (has_keyboard) {
        struct termios keyboard = saved_termios;
        keyboard.c_lflag &= ~(tcflag_t)(ICANON | ECHO);
        tcsetattr(STDIN_FILENO, TCSANOW, &keyboard);
    }
    /* One write for each frame, so that it does not flicker. */
    setvbuf(stdout, frame, _IOFBF, sizeof frame);
    /* The alternate screen, no wrapping, and no cursor. */
    fputs("\033[?1049h\033[?7l\033[?25l", stdout);
}

void screen_close(void)
{
    fputs("\033[?25h\033[?7h\033[?1049l", stdout);
    fflush(stdout);
    if (has_keyboard)
        tcsetattr(STDIN_FILENO, TCSANOW, &saved_termios);
}

int screen_clear(void)
{
    struct winsize size = {0};

    ioctl(STDOUT_FILENO, TIOCGWINSZ, &size);
    fputs("\033[H\033[J", stdout);
    return (size.ws_row ? size.ws_row : DEFAULT_LINES) - 1;
}

bool screen_show(uint64_t ms)
{
    struct pollfd keyboard = {has_keyboard ? STDIN_FILENO : -1, POLLIN};
    char key = 0;

    if (fflush(stdout) || leaving)
        return false;
    if (poll(&keyboard, 1, ms < MAX_WAIT_MS ? (int)ms : MAX_WAIT_MS) > 0 &&
        read(STDIN_FILENO, &key, 1) != 1)
        return false;
    return !leaving && key != 'q' && key != 'Q';
}
