#!/bin/sh
# Installs a build, moves the installation, and uses it as a C programmer would.
# Usage: installed.sh CMAKE BUILD EXAMPLE_FOLDER LIBDIR, with CC and CFLAGS set.
set -eu
cmake=$1 build=$2 example=$3
work=$(mktemp -d /tmp/ovd-test-XXXXXX)
prefix=$work/moved lib=$work/moved/$4 daemon=
trap '[ -z "$daemon" ] || { kill "$daemon"; wait "$daemon"; }; rm -rf "$work"' EXIT

fail() {
    echo "$*" >&2
    exit 1
}

"$cmake" --install "$build" --prefix "$work/first" >/dev/null
mv "$work/first" "$prefix"
cd "$work"

stray=$(nm -D --defined-only "$lib/libovd.so" | grep -v -e ' ovd_[a-z]' -e ' OVD_1$') &&
    fail "libovd exports more than its interface: $stray"
stray=$(readelf -d "$lib/libovd.so" | grep NEEDED |
    grep -Ev '\[(libc|libm|libprotobuf-c|ld-linux[^.]*|lib[a-z]+san)\.so') &&
    fail "libovd needs more than libc, libm and protobuf-c: $stray"
stray=$(nm -D --undefined-only "$lib/libovd.so" |
    grep -Ew 'abort|exit|stdout|stderr|puts|printf|sigaction|signal') &&
    fail "libovd calls what a library must not: $stray"

# shellcheck disable=SC2046,SC2086 # each of these holds several words
$CC $CFLAGS -std=c11 -Wall -Wextra -Wpedantic -Werror -o with_pkg_config "$example/rms_norm.c" \
    $(PKG_CONFIG_LIBDIR=$lib/pkgconfig pkg-config --cflags --libs ovd) -Wl,-rpath,"$lib"
"$cmake" -S "$example" -B with_cmake -DCMAKE_PREFIX_PATH="$prefix" >/dev/null
"$cmake" --build with_cmake >/dev/null

export OVD_SOCKET="$work/ovd.sock"
./with_pkg_config 2>error && fail "the example succeeded with no daemon"
grep -qF "$OVD_SOCKET" error || fail "the error does not name the socket: $(cat error)"
[ "$(with_cmake/leased)" = "31.999 from reference: no_daemon" ] ||
    fail "the leased example needs a daemon"

backend=${OVD_TEST_BACKEND:-host}
XDG_CONFIG_HOME=$work/config "$prefix/bin/ovd" --state state --backend "$backend" &
daemon=$!
timeout 60 sh -c 'until [ -S "$OVD_SOCKET" ]; do sleep 0.02; done' || fail "no daemon started"

for program in ./with_pkg_config with_cmake/rms_norm; do
    $program | sed 's/ on .*//' >output
    diff - output <<END
served by rms_norm.$backend
1.000 -1.000 1.000 -1.000
0.000 0.000 0.000 2.000
END
done

[ "$backend" = cuda ] || [ "$(with_cmake/leased | tail -n 1)" = "31.999 from rms_norm.host" ] ||
    fail "the leased example got no lease"
