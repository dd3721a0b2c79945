# The shell reads this before each of the agent's commands, in the sandbox if there is one.
# The service has set $TMPDIR, $kit (this folder), $fonts (its copy of matplotlib's font list) and
# $results (the folder that has one for each conversation).

# A space would split an unquoted $OUT, so such a path gets another name.
case $results in *[[:space:]]*)
  [ -e "$TMPDIR/.results" ] || ln -s "$results" "$TMPDIR/.results" 2>/dev/null
  results=$TMPDIR/.results
  ;;
esac
export OUT="$results/$CLAUDE_CODE_SESSION_ID"

# An empty entry would mean the current folder.
export PATH="$kit/bin${PATH:+:$PATH}"
export PYTHONPATH="$kit/python${PYTHONPATH:+:$PYTHONPATH}"

# numpy's idle threads spin for 2^28 cycles before they sleep, which costs every script CPU.
# They are not capped, since a large regression needs them all.
export OPENBLAS_THREAD_TIMEOUT="${OPENBLAS_THREAD_TIMEOUT:-20}"

# On a Mac, matplotlib would choose a backend with windows, which aborts in a sandbox.
export MPLBACKEND="${MPLBACKEND:-Agg}"

# The usual caches are read-only in a sandbox, and every chart would come with a complaint.
export MPLCONFIGDIR="$TMPDIR/matplotlib"
export XDG_CACHE_HOME="$TMPDIR/cache"
# A copy, so that no conversation can change what the next one reads. It fails if the list is
# removed meanwhile, and matplotlib then builds what is missing or cut short.
if [ -d "$fonts" ] && [ ! -e "$MPLCONFIGDIR" ]; then
  cp -R "$fonts/." "$MPLCONFIGDIR" 2>/dev/null
fi

# So that when memory runs out, the kernel kills a command and not the server.
{ echo 1000 >/proc/self/oom_score_adj; } 2>/dev/null

unset kit fonts results
