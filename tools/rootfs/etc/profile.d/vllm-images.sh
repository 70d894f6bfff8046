# shellcheck shell=sh
# Debian's /etc/profile resets PATH in a login shell. This restores the PATH that the shell was started with,
# so that a derived image's additions stay. `su -` and sshd pass none of ours, and get the image's folders.
started_with=$(sed -zn 's/^PATH=//p' "/proc/$$/environ" 2>/dev/null | tr -d '\0')
case ":$started_with:" in
*:/opt/venv/bin:*) PATH=$started_with ;;
*)
    PATH=/opt/vllm-images/bin:/opt/venv/bin:$PATH
    if [ -d /usr/local/cuda/bin ]; then PATH=$PATH:/usr/local/nvidia/bin:/usr/local/cuda/bin; fi
    ;;
esac
unset started_with
export PATH
