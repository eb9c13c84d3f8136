/* The default paths of the daemon's socket, and checks of them. */
#pragma once

#include <stdbool.h>
#include <sys/un.h>

#include "base/error.h"

#define SOCKET_PATH_SYSTEM "/run/ovd/ovd.sock"

/* The value of $OVD_SOCKET, or NULL if that is unset or empty. */
const char *socket_path_from_environment(void);

/*
 * Writes $XDG_RUNTIME_DIR/ovd/ovd.sock, or else /tmp/ovd-$UID/ovd.sock. Returns true for the
 * second, whose folder anyone could have made: pass it to socket_path_check_folder before use.
 */
bool socket_path_of_user(char *out, size_t size);

/* Checks that the socket's folder is this user's, and that nobody else can write to it. */
int socket_path_check_folder(const char *path, struct error *err);

/* Fills *address. Fails if the path is empty, or too long for a Unix socket. */
int socket_path_address(const char *path, struct sockaddr_un *address, struct error *err);
