# shellcheck shell=dash
# parameter NAME: prints the value of NAME=VALUE or NAME="A VALUE" on the kernel's command line.
parameter() {
    local line
    read -r line </proc/cmdline
    line=" $line"
    case $line in
    *" $1=\""*) line=${line##*" $1=\""} && printf '%s\n' "${line%%\"*}" ;;
    *" $1="*) line=${line##*" $1="} && printf '%s\n' "${line%% *}" ;;
    esac
}
