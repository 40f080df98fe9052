"""Limits the system calls of this process and its descendants. A call that is not listed fails with ENOSYS.

Tables are `name:number on x86_64:number on aarch64`.
"""

import ctypes
import errno
import os
import struct

from interlock.artifacts.confine.libc import PR_SET_DUMPABLE, PR_SET_PDEATHSIG, PR_SET_SECCOMP, prctl

ARCHITECTURES = {"x86_64": (1, 0xC000003E), "aarch64": (2, 0xC00000B7)}

_ALLOWED = """
    read:0:63 write:1:64 close:3:57 stat:4: fstat:5:80 lstat:6: newfstatat:262:79 statx:332:291 poll:7: ppoll:271:73
    select:23: pselect6:270:72 lseek:8:62 mmap:9:222 mprotect:10:226 munmap:11:215 mremap:25:216 msync:26:227
    mincore:27:232 madvise:28:233 brk:12:214 rt_sigaction:13:134 rt_sigprocmask:14:135 rt_sigreturn:15:139
    rt_sigpending:127:136 rt_sigtimedwait:128:137 rt_sigsuspend:130:133 sigaltstack:131:132 pread64:17:67
    pwrite64:18:68 readv:19:65 writev:20:66 preadv:295:69 pwritev:296:70 preadv2:327:286 pwritev2:328:287 access:21:
    faccessat:269:48 faccessat2:439:439 pipe:22: pipe2:293:59 sched_yield:24:124 dup:32:23 dup2:33: dup3:292:24
    pause:34: nanosleep:35:101 clock_nanosleep:230:115 getitimer:36:102 setitimer:38:103 alarm:37: getpid:39:172
    gettid:186:178 getppid:110:173 getpgrp:111: getpgid:121:155 getsid:124:156 sendfile:40:71
    copy_file_range:326:285 sendto:44:206 recvfrom:45:207 sendmsg:46:211 recvmsg:47:212 shutdown:48:210
    getsockname:51:204 getpeername:52:205 getsockopt:55:209 fork:57: vfork:58: execve:59:221 exit:60:93
    exit_group:231:94 wait4:61:260 waitid:247:95 uname:63:160 flock:73:32 fsync:74:82 fdatasync:75:83
    ftruncate:77:46 getdents:78: getdents64:217:61 getcwd:79:17 chdir:80:49 fchdir:81:50 rename:82: renameat:264:38
    renameat2:316:276 mkdir:83: mkdirat:258:34 rmdir:84: creat:85: link:86: linkat:265:37 unlink:87: unlinkat:263:35
    readlink:89: readlinkat:267:78 umask:95:166 gettimeofday:96:169 time:201: times:100:153 clock_gettime:228:113
    clock_getres:229:114 getrlimit:97:163 getrusage:98:165 sysinfo:99:179 getuid:102:174 getgid:104:176
    geteuid:107:175 getegid:108:177 getgroups:115:158 getresuid:118:148 getresgid:120:150 statfs:137:43
    fstatfs:138:44 getpriority:140:141 sched_getparam:143:121 sched_getscheduler:145:120
    sched_get_priority_max:146:125 sched_get_priority_min:147:126 sched_getaffinity:204:123 get_mempolicy:239:236
    getcpu:309:168 arch_prctl:158: futex:202:98 set_tid_address:218:96 set_robust_list:273:99
    restart_syscall:219:128 rseq:334:293 membarrier:324:283 fadvise64:221:223 epoll_create:213: epoll_create1:291:20
    epoll_ctl:233:21 epoll_wait:232: epoll_pwait:281:22 eventfd2:290:19 getrandom:318:278
"""
# These report success and do nothing. Landlock does not guard a file's mode, owner or times, and a process that
# left its group would outlive the job; but ordinary code, such as `shutil.copy`, makes these calls.
_IGNORED = """
    chmod:90: fchmod:91:52 fchmodat:268:53 fchmodat2:452:452 chown:92: fchown:93:55 lchown:94: fchownat:260:54
    utime:132: utimes:235: futimesat:261: utimensat:280:88 setsid:112:157 setpgid:109:154 setpriority:141:140
    sched_setaffinity:203:122
"""
_UNSUPPORTED = """
    setxattr:188:5 lsetxattr:189:6 fsetxattr:190:7 getxattr:191:8 lgetxattr:192:9 fgetxattr:193:10 listxattr:194:11
    llistxattr:195:12 flistxattr:196:13 fallocate:285:47
"""
_BY_ARGUMENT = """
    open:2: openat:257:56 socket:41:198 socketpair:53:199 clone:56:220 ioctl:16:29 fcntl:72:25 prctl:157:167
    prlimit64:302:261 kill:62:129 tgkill:234:131
"""

_LOAD, _AND, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x54, 0x15, 0x06
_ALLOW, _ERRNO, _KILL = 0x7FFF0000, 0x00050000, 0x80000000
_NEW_NAMESPACES = 0x7E020000
_HARMLESS_IOCTLS = [0x5401, 0x541B, 0x5421, 0x5450, 0x5451]  # TCGETS, FIONREAD, FIONBIO, FIONCLEX, FIOCLEX
_SIGNALLING_FCNTLS = [8, 15, 1024]  # F_SETOWN, F_SETOWN_EX, F_SETLEASE

Program = list[tuple[int, int, int, int]]


def restrict(signals_are_scoped: bool) -> None:
    instructions = program(os.uname().machine, os.getpid(), signals_are_scoped)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    prctl(PR_SET_SECCOMP, 2, struct.pack("HP", len(instructions), ctypes.addressof(code)))


def program(machine: str, pid: int, signals_are_scoped: bool) -> Program:
    """Classic BPF. Where Landlock cannot scope signals, only the job's first process and its group can be sent one."""
    column, architecture = ARCHITECTURES[machine]
    allow, deny = _answer(_ALLOW), _answer(_ERRNO | errno.EPERM)
    truncates_unwritable = [os.O_RDONLY | os.O_TRUNC, os.O_ACCMODE | os.O_TRUNC]  # unguarded before Landlock 3
    by_argument = {
        "open": _test(1, truncates_unwritable, deny, allow, os.O_ACCMODE | os.O_TRUNC),
        "openat": _test(2, truncates_unwritable, deny, allow, os.O_ACCMODE | os.O_TRUNC),
        "socket": deny,
        "socketpair": _test(1, [1], allow, deny, 0xF),  # streams only: a datagram can be sent to any address
        "clone": _test(0, [0], allow, deny, _NEW_NAMESPACES),
        "ioctl": _test(1, _HARMLESS_IOCTLS, allow, _answer(_ERRNO | errno.ENOTTY)),
        "fcntl": _test(1, _SIGNALLING_FCNTLS, deny, allow),
        "prctl": _test(0, [PR_SET_PDEATHSIG, PR_SET_DUMPABLE], deny, allow),
        "prlimit64": _test(0, [0], allow, deny),
        "kill": allow if signals_are_scoped else _test(0, [0, pid, -pid & 0xFFFFFFFF], allow, deny),
        "tgkill": allow if signals_are_scoped else _test(0, [pid], allow, deny),
    }
    instructions = [(_LOAD, 0, 0, 4), (_JUMP_IF_EQUAL, 1, 0, architecture), *_answer(_KILL), (_LOAD, 0, 0, 0)]
    for table, answer in (
        (_ALLOWED, allow),
        (_IGNORED, _answer(_ERRNO)),
        (_UNSUPPORTED, _answer(_ERRNO | errno.EOPNOTSUPP)),
        (_BY_ARGUMENT, []),
    ):
        for fields in (entry.split(":") for entry in table.split()):
            if fields[column]:
                body = answer or by_argument[fields[0]]
                instructions += [(_JUMP_IF_EQUAL, 0, len(body), int(fields[column])), *body]
    return instructions + _answer(_ERRNO | errno.ENOSYS)


def _answer(action: int) -> Program:
    return [(_RETURN, 0, 0, action)]


def _test(argument: int, values: list[int], then: Program, otherwise: Program, mask: int = 0xFFFFFFFF) -> Program:
    """`then` if the argument's low word, masked, is among `values`."""
    jumps = [(_JUMP_IF_EQUAL, len(values) - index, 0, value) for index, value in enumerate(values)]
    return [(_LOAD, 0, 0, 16 + 8 * argument), (_AND, 0, 0, mask), *jumps, *otherwise, *then]
