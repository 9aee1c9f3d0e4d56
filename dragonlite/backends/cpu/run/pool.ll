; The native half of the thread pool. pool.py appends @relax, @flush_denormals and @restore_mode.
;
; Each launch's tasks are dealt into one contiguous share for each thread, so that a thread meets
; the same part of a tensor from kernel to kernel, in its own cache. A thread that runs out takes
; from the other shares, so a worker that is asleep or descheduled holds nobody up.
;
; Tickets only ever rise. A thread that wins one reads the launch afterwards, and the launch
; cannot change until that task is counted as done.

%Launch = type { ptr, ptr, i64 }                          ; kernel, arguments, tasks
%Share = type { i64, i64, i64, [13 x i64] }               ; ticket, limit, task minus ticket
%State = type { i64, [15 x i64],                          ; 0: tasks done
                ptr, ptr, i64, i64, i64,                  ; 2: launch, scratch, its stride, threads, running
                { ptr, [10 x i64] },                      ; 7: the system's function to yield
                [0 x %Share] }                            ; 8

; After a long wait, offers the core to another thread, which may be the one that is waited for.
define internal void @give_way(ptr %state, i64 %idle) nounwind {
entry:
  %turn = and i64 %idle, 255
  %long = icmp eq i64 %turn, 255
  br i1 %long, label %yield, label %leave
yield:
  %function.at = getelementptr %State, ptr %state, i64 0, i32 7, i32 0
  %function = load ptr, ptr %function.at
  call i32 %function()
  br label %leave
leave:
  ret void
}

; Runs tasks until none is left, own share first. Returns how many it ran.
define internal i64 @work(ptr %state, i64 %me) nounwind {
entry:
  %launch.at = getelementptr %State, ptr %state, i64 0, i32 2
  %scratch.at = getelementptr %State, ptr %state, i64 0, i32 3
  %stride.at = getelementptr %State, ptr %state, i64 0, i32 4
  %threads.at = getelementptr %State, ptr %state, i64 0, i32 5
  %threads = load i64, ptr %threads.at
  br label %look
look:
  %whose = phi i64 [%me, %entry], [%whose, %claim], [%whose, %run], [%neighbour, %move]
  %ran = phi i64 [0, %entry], [%ran, %claim], [%ran.more, %run], [%ran, %move]
  %ticket.at = getelementptr %State, ptr %state, i64 0, i32 8, i64 %whose, i32 0
  %limit.at = getelementptr %State, ptr %state, i64 0, i32 8, i64 %whose, i32 1
  %bias.at = getelementptr %State, ptr %state, i64 0, i32 8, i64 %whose, i32 2
  %ticket = load atomic i64, ptr %ticket.at monotonic, align 8
  %limit = load atomic i64, ptr %limit.at acquire, align 8
  %any = icmp slt i64 %ticket, %limit
  br i1 %any, label %claim, label %move
claim:
  %ticket.next = add i64 %ticket, 1
  %swap = cmpxchg ptr %ticket.at, i64 %ticket, i64 %ticket.next acq_rel monotonic
  %won = extractvalue { i64, i1 } %swap, 1
  br i1 %won, label %run, label %look
run:
  %bias = load i64, ptr %bias.at
  %task = add i64 %ticket, %bias
  %launch = load ptr, ptr %launch.at
  %scratch.all = load ptr, ptr %scratch.at
  %stride = load i64, ptr %stride.at
  %scratch.offset = mul i64 %stride, %me
  %scratch = getelementptr i8, ptr %scratch.all, i64 %scratch.offset
  call void @call(ptr %launch, i64 %task, ptr %scratch)
  %ran.more = add i64 %ran, 1
  br label %look
move:
  %following = add i64 %whose, 1
  %wraps = icmp eq i64 %following, %threads
  %neighbour = select i1 %wraps, i64 0, i64 %following
  %round = icmp eq i64 %neighbour, %me
  br i1 %round, label %finish, label %look
finish:
  %idle = icmp eq i64 %ran, 0
  br i1 %idle, label %rest, label %report
rest:
  call void @relax()
  ret i64 0
report:
  atomicrmw add ptr %state, i64 %ran release
  ret i64 %ran
}

define internal void @call(ptr %launch, i64 %task, ptr %scratch) nounwind {
  %kernel = load ptr, ptr %launch
  %arguments.at = getelementptr %Launch, ptr %launch, i64 0, i32 1
  %arguments = load ptr, ptr %arguments.at
  call void %kernel(ptr %arguments, i64 %task, ptr %scratch)
  ret void
}

; A worker. It returns, to sleep in Python, after %patience idle turns between runs.
define void @serve(ptr %state, i64 %me, i64 %patience) nounwind {
entry:
  %mode = call i64 @flush_denormals()
  %running.at = getelementptr %State, ptr %state, i64 0, i32 6
  br label %turn
turn:
  %idle = phi i64 [0, %entry], [%idle.next, %turn]
  %waited = phi i64 [0, %entry], [%waited.next, %turn]
  %ran = call i64 @work(ptr %state, i64 %me)
  %worked = icmp ne i64 %ran, 0
  %waited.more = add i64 %waited, 1
  %waited.next = select i1 %worked, i64 0, i64 %waited.more
  call void @give_way(ptr %state, i64 %waited.next)
  %running = load atomic i64, ptr %running.at monotonic, align 8
  %signs = or i64 %ran, %running              ; nobody would wake a worker that slept in mid-run
  %wanted = icmp ne i64 %signs, 0
  %idle.more = add i64 %idle, 1
  %idle.next = select i1 %wanted, i64 0, i64 %idle.more
  %stay = icmp slt i64 %idle.next, %patience
  br i1 %stay, label %turn, label %leave
leave:
  call void @restore_mode(i64 %mode)
  ret void
}

; Deals out %tasks and works on them until all are done.
define internal void @share_out(ptr %state, ptr %launch, i64 %tasks) nounwind {
entry:
  %launch.at = getelementptr %State, ptr %state, i64 0, i32 2
  %threads.at = getelementptr %State, ptr %state, i64 0, i32 5
  %threads = load i64, ptr %threads.at
  %done.before = load atomic i64, ptr %state monotonic, align 8
  %goal = add i64 %done.before, %tasks
  store ptr %launch, ptr %launch.at
  br label %deal
deal:
  %whose = phi i64 [0, %entry], [%following, %deal]
  %first = phi i64 [0, %entry], [%end, %deal]
  %following = add i64 %whose, 1
  %scaled = mul i64 %tasks, %following
  %end = udiv i64 %scaled, %threads
  %limit.at = getelementptr %State, ptr %state, i64 0, i32 8, i64 %whose, i32 1
  %bias.at = getelementptr %State, ptr %state, i64 0, i32 8, i64 %whose, i32 2
  %limit.old = load atomic i64, ptr %limit.at monotonic, align 8
  %bias = sub i64 %first, %limit.old
  %limit = sub i64 %end, %bias
  store i64 %bias, ptr %bias.at
  store atomic i64 %limit, ptr %limit.at release, align 8
  %dealt = icmp eq i64 %following, %threads
  br i1 %dealt, label %help, label %deal
help:
  %waited = phi i64 [0, %deal], [%waited.more, %help]
  %waited.more = add i64 %waited, 1
  call void @give_way(ptr %state, i64 %waited)
  call i64 @work(ptr %state, i64 0)
  %done = load atomic i64, ptr %state acquire, align 8
  %complete = icmp eq i64 %done, %goal
  br i1 %complete, label %leave, label %help
leave:
  ret void
}

; Runs %count launches, one after the other.
define void @run(ptr %state, ptr %launches, i64 %count, ptr %scratch, i64 %stride) nounwind {
entry:
  %mode = call i64 @flush_denormals()
  %scratch.at = getelementptr %State, ptr %state, i64 0, i32 3
  %stride.at = getelementptr %State, ptr %state, i64 0, i32 4
  %running.at = getelementptr %State, ptr %state, i64 0, i32 6
  store ptr %scratch, ptr %scratch.at
  store i64 %stride, ptr %stride.at
  store atomic i64 1, ptr %running.at monotonic, align 8
  br label %next
next:
  %index = phi i64 [0, %entry], [%following, %pick], [%following, %alone], [%following, %together]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %pick, label %leave
pick:
  %following = add i64 %index, 1
  %launch = getelementptr %Launch, ptr %launches, i64 %index
  %tasks.at = getelementptr %Launch, ptr %launch, i64 0, i32 2
  %tasks = load i64, ptr %tasks.at
  switch i64 %tasks, label %together [ i64 0, label %next
                                       i64 1, label %alone ]
alone:
  call void @call(ptr %launch, i64 0, ptr %scratch)
  br label %next
together:
  call void @share_out(ptr %state, ptr %launch, i64 %tasks)
  br label %next
leave:
  store atomic i64 0, ptr %running.at monotonic, align 8
  call void @restore_mode(i64 %mode)
  ret void
}

; A kernel whose arguments are a target, a source and a number of bytes.
define void @copy(ptr %arguments, i64 %task, ptr %scratch) nounwind {
  %target = load ptr, ptr %arguments
  %source.at = getelementptr i64, ptr %arguments, i64 1
  %source = load ptr, ptr %source.at
  %count.at = getelementptr i64, ptr %arguments, i64 2
  %count = load i64, ptr %count.at
  call void @llvm.memmove.p0.p0.i64(ptr %target, ptr %source, i64 %count, i1 false)
  ret void
}
declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)
