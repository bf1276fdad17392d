#!/bin/bash
# The load under which backups join. It runs in the guest.
#   fill:  fills the guest's memory with incompressible data
#   churn: rewrites 100 MiB of that a second and writes to the disk, until /fill/stop exists
set -euo pipefail
readonly SEED_MIB=10 SPARE_MIB=64 STEP_MICROSECONDS=100000

# Copying is much quicker than making random bytes, and no compressor looks 10 MiB back.
write_part() { dd if=/fill/seed of="/fill/$1" bs=1M conv=notrunc status=none; }

fill() {
    mkdir -p /fill
    mount -t tmpfs -o size=100% tmpfs /fill
    head -c "${SEED_MIB}M" /dev/urandom >/fill/seed
    local kib parts part
    read -r _ kib _ < <(grep MemAvailable /proc/meminfo)
    parts=$(((kib * 98 / 100 / 1024 - SPARE_MIB) / SEED_MIB))
    ((parts > 0))
    for ((part = 0; part < parts; part++)); do write_part "$part"; done
    echo "$parts" >/fill/parts
    echo 0 >/fill/dirtied
}

churn() {
    local parts step due=${EPOCHREALTIME/./} early
    parts=$(</fill/parts)
    for ((step = 1; ; step++)); do
        write_part $((step % parts))
        dd if=/fill/seed of=/var/tmp/churn bs=64K count=1 conv=notrunc,fsync status=none
        echo $((step * SEED_MIB)) >>/fill/dirtied
        [[ ! -e /fill/stop ]] || break
        due=$((due + STEP_MICROSECONDS)) early=$((due - ${EPOCHREALTIME/./}))
        # Time that was lost is not made up, which would be a burst above the rate.
        if ((early > 0)); then sleep "${early}e-6"; else due=$((due - early)); fi
    done
    cmp /fill/seed "/fill/$((step % parts))"
}

"$1"
