# shellcheck shell=bash
# Sourced by scripts/two-hosts, within its namespaces. All of the cluster's files are in the private
# /run, and its daemons end with the command.

# Starts Slurm on host-a and host-b. Each claims 8 cores and 8 GPUs, which need not exist.
start_slurm() {
  local folder=/run/slurm gpu
  mkdir -p $folder/tmp /run/munge
  for gpu in "$folder"/gpu{0..7}; do mknod "$gpu" c 1 3; done # the numbers of /dev/null
  # No control group is used. Left to detect the version, slurmd would want them mounted.
  echo CgroupPlugin=cgroup/v1 >$folder/cgroup.conf
  echo "Name=gpu File=$folder/gpu[0-7]" >$folder/gres.conf
  export SLURM_CONF=$folder/slurm.conf
  cat >$SLURM_CONF <<END
ClusterName=two-hosts
SlurmctldHost=host-a
SlurmUser=root
# A requeued job waits this many seconds before it may start again.
AuthInfo=cred_expire=5
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/%n
SlurmctldPidFile=$folder/controller.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/controller.log
SlurmdLogFile=$folder/%n.log
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
TmpFS=$folder/tmp
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MpiDefault=none
MailProg=/bin/true
GresTypes=gpu
NodeName=host-a,host-b CPUs=8 Gres=gpu:8
PartitionName=all Nodes=ALL Default=YES
END
  mungekey --keyfile $folder/key
  munged --force --key-file $folder/key --log-file $folder/munge.log --seed-file $folder/seed
  slurmctld -c
  slurmd
  # PMIx wants a TmpFS for each node. A failure is reported below, with the logs.
  /run/agent host-b "mount -t tmpfs none $folder/tmp; slurmd" || true
  for _ in {1..300}; do
    [[ $(sinfo --noheader --states=idle --format=%D) != 2 ]] || return 0
    sleep 0.1
  done
  tail -n 20 $folder/*.log >&2
  die "Slurm did not start"
}
