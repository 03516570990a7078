# Prints "KEY VALUE" lines about this host, and changes nothing.
# Arguments: our folder; the Python that the user named, or ""; the client's own Python.

say() { printf '%s %s\n' "$1" "$2"; }

say_lines() { while IFS= read -r line; do say "$1" "$line"; done; }

say_file() { [ -r "$2" ] && say_lines "$1" <"$2"; }

expand() {
    case $1 in
        "~" | "~/"*) expanded=$HOME${1#"~"} ;;
        /*) expanded=$1 ;;
        *) expanded=$HOME/$1 ;;
    esac
}

DESCRIBE_PYTHON='
import os, sys
if sys.implementation.name == "cpython" and sys.maxsize > 2**32 and sys.abiflags in ("", "m"):
    missing = []
    for name in ("_sqlite3", "_ssl", "_ctypes", "zlib"):
        try:
            __import__(name)
        except ImportError:
            missing.append(name.lstrip("_"))
    path = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
    line = "python %s %d.%d.%d [%s] " % ((sys.argv[1],) + sys.version_info[:3] + (",".join(missing),))
    os.write(1, line.encode() + os.fsencode(path) + b"\n")
'

describe_pythons() {
    rank=0
    for candidate; do
        [ -f "$candidate" ] && [ -x "$candidate" ] || continue
        rank=$((rank + 1))
        earlier=0
        for other; do
            [ -f "$other" ] && [ -x "$other" ] && earlier=$((earlier + 1))
            [ "$other" -ef "$candidate" ] && break
        done
        [ "$earlier" -eq "$rank" ] && "$candidate" -I -S -B -c "$DESCRIBE_PYTHON" "$rank" &
    done
    wait
}

find_pythons() {
    client_python=$1
    set --
    old_ifs=$IFS
    IFS=:
    for folder in /usr/bin /usr/local/bin $PATH; do
        # A shim is slow, and what it runs depends on the current folder.
        case $folder in */shims | */shims/ | /mnt/?/* | [!/]* | "") continue ;; esac
        for candidate in "$folder"/python3 "$folder"/python3.1[1-9]; do
            [ -x "$candidate" ] && set -- "$@" "$candidate"
        done
    done
    IFS=$old_ifs
    describe_pythons "$@" \
        "$HOME"/.local/share/uv/python/cpython-3.1[1-9].*/bin/python3 \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[1-9].*/bin/python3 \
        /opt/conda/bin/python3 "$HOME"/*conda3/bin/python3 "$HOME"/miniforge3/bin/python3 \
        "$client_python"
}

# A shared lock on any file of that file system shows whether locks work there. flock exits with 1 if they conflict.
describe_locks() {
    for folder in "$1" "$HOME"; do
        [ "$(stat -L -c %d "$folder")" = "$(stat -L -c %d "$1")" ] || continue
        file=$(find -H "$folder" -maxdepth 2 -xdev -type f -readable -print -quit)
        [ -f "$file" ] || continue
        complaint=$(timeout 20 flock -n -s 9 2>&1 9<"$file")
        case $? in
            124) say lock_problem "the file server does not answer" ;;
            65 | 71) say lock_problem "${complaint##*: }" ;;
        esac
        return
    done
}

describe_folder() {
    say root "$1"
    for layer in "$1"/runtimes/*/; do
        layer=${layer%/}
        [ -d "$layer" ] && say runtime "${layer##*/}"
    done
    existing=$1/runtimes
    until [ -e "${existing:-/}" ]; do existing=${existing%/*}; done
    existing=${existing:-/}
    [ -d "$existing" ] && [ -w "$existing" ] && say writable root
    [ -d /tmp ] && [ -w /tmp ] && say writable tmp
    df -Pk "$existing" | say_lines df
    describe_locks "$existing"
    cd -P "$existing" && say physical_root "$PWD"
    say_file mount /proc/self/mounts
}

# A limit on any ancestor binds this process too.
describe_cgroups() {
    while IFS=: read -r _ controllers group; do
        case ,$controllers, in
            ,,) top=/sys/fs/cgroup ;;
            *,memory,*) top=/sys/fs/cgroup/memory ;;
            *,cpu,*) top=/sys/fs/cgroup/cpu ;;
            *) continue ;;
        esac
        while :; do
            say_file memory_limit "$top$group/memory.max"
            say_file memory_limit "$top$group/memory.limit_in_bytes"
            say_file cpu_limit "$top$group/cpu.max"
            read -r quota <"$top$group/cpu.cfs_quota_us" &&
                read -r period <"$top$group/cpu.cfs_period_us" && say cpu_limit "$quota $period"
            case $group in */*) group=${group%/*} ;; *) break ;; esac
        done
    done </proc/self/cgroup
}

describe_logind() {
    [ -e "/var/lib/systemd/linger/$1" ] && say lingers yes
    busctl --timeout=2 get-property org.freedesktop.login1 /org/freedesktop/login1 \
        org.freedesktop.login1.Manager KillUserProcesses KillOnlyUsers KillExcludeUsers | say_lines logind_bus
    for folder in /usr/lib /usr/local/lib /run /etc; do
        for file in "$folder"/systemd/logind.conf "$folder"/systemd/logind.conf.d/*.conf; do
            [ -r "$file" ] || continue
            say logind_file "$file"
            while read -r line || [ -n "$line" ]; do
                case $line in Kill*) say logind_file "$line" ;; esac
            done <"$file"
        done
    done
}

# A small image may lack getconf. The library and its loader each say "... version 2.36." when they are run.
ask_glibc() {
    for program in /lib*/ld-linux-*.so.* /lib*/libc.so.6 /lib/*/libc.so.6; do
        banner=$("$program" --version | head -n 1)
        case $banner in *" release version "*) echo "glibc ${banner#* release version }" && return ;; esac
    done
}

main() {
    case $2 in
        "") find_pythons "$3" ;;
        */*) expand "$2" && describe_pythons "$expanded" ;;
        *) describe_pythons "$(command -v "$2")" ;;
    esac &
    command -v bash >/dev/null || say missing_tool bash
    PATH=$PATH:/usr/bin:/bin:/usr/sbin:/sbin
    export LC_ALL=C
    unset OMP_NUM_THREADS OMP_THREAD_LIMIT # nproc obeys these
    user=$(id -un) || user=${USER:-$user}
    say user "$user"
    say home "$HOME"
    say uname "$(uname -snm)"
    say libc "$(getconf GNU_LIBC_VERSION || ask_glibc)"
    say cpus "$(nproc || getconf _NPROCESSORS_ONLN)"
    say ssh_connection "${SSH_CONNECTION-}"
    say addresses "$(hostname -I)"
    ip -o -4 address | say_lines interface
    ip -4 route show default | say_lines default_route
    grep -B1 '/32 host LOCAL' /proc/net/fib_trie | say_lines local_route
    read -r line </proc/meminfo && say memory "$line"
    say_file limit /proc/self/limits
    describe_cgroups
    describe_logind "$user"
    expand "$1"
    # The end of a background job interrupts a test that waits for an NFS server, so these run in a shell with none.
    (describe_folder "$expanded")
    wait
    say end yes
}

main "$@" </dev/null 2>/dev/null
