%% The shim is a RabbitMQ plugin that keeps no messages. It hands each message that asks for a delay to the
%% sidecar, through a quorum queue. This module starts and stops it.
%%
%% One build has to load on every RabbitMQ from 3.13 on, and to compile without the broker's header files. So the
%% modules use no macro, and each declares the broker's records that it reads. Those have not changed since 3.12.
-module(xdelay_shim).
-export([start/0, stop/0, nodes/0, has_type/0, has_message_interceptors/0]).
-compile({no_auto_import, [nodes/0]}).

%% The type has to exist before queues recover, because they may dead-letter to it at once.
-rabbit_boot_step({xdelay_shim, [{description, "the exchange type x-delayed-message, served by xdelay"},
                                 {mfa, {xdelay_shim, start, []}},
                                 {cleanup, {xdelay_shim, stop, []}},
                                 {requires, core_initialized},
                                 {enables, recovery}]}).

-spec start() -> ok.
start() ->
    code:which(mc) =/= non_existing orelse error("xdelay_shim needs RabbitMQ 3.13 or later"),
    ok = xdelay_shim_notes:start_clock(),
    [ok = rabbit_sup:start_restartable_child(Server)
     || Server <- [xdelay_shim_queues, xdelay_shim_topics, xdelay_shim_dead_letters]],
    {module, _} = code:ensure_loaded(xdelay_shim_exchange),
    has_message_interceptors() andalso rabbit_msg_interceptor:add([{xdelay_shim_notes, #{}}]),
    ok = rabbit_registry:register(channel_interceptor, <<"xdelay">>, xdelay_shim_channel),
    %% The broker starts two plugins in no fixed order. So the old plugin keeps the type for as long as it is
    %% enabled, and only `xdelay migrate shim` takes the type from it.
    case lists:keymember(rabbitmq_delayed_message_exchange, 1, application:loaded_applications()) of
        true -> logger:warning("xdelay_shim leaves x-delayed-message to rabbitmq_delayed_message_exchange, which "
                               "is enabled too. `xdelay migrate shim` changes them over");
        false -> ok = rabbit_registry:register(exchange, <<"x-delayed-message">>, xdelay_shim_exchange)
    end.

-spec stop() -> ok.
stop() ->
    has_type() andalso rabbit_registry:unregister(exchange, <<"x-delayed-message">>),
    ok = rabbit_registry:unregister(channel_interceptor, <<"xdelay">>),
    has_message_interceptors() andalso rabbit_msg_interceptor:remove([{xdelay_shim_notes, #{}}]),
    lists:foreach(fun rabbit_sup:stop_child/1,
                  [xdelay_shim_dead_letters_sup, xdelay_shim_queues_sup, xdelay_shim_topics_sup]).

%% Returns the nodes that are connected now. Unlike the broker's own list, this one never waits for a node.
-spec nodes() -> [node(), ...].
nodes() ->
    [node() | erlang:nodes()].

%% Returns false while the type is the old plugin's. Both can be enabled during a change-over, and after a change
%% back a channel still calls the module that it has used before.
-spec has_type() -> boolean().
has_type() ->
    rabbit_registry:lookup_module(exchange, 'x-delayed-message') =:= {ok, xdelay_shim_exchange}.

%% Returns true from RabbitMQ 4.2 on, where a plugin can change a message as it is delivered.
-spec has_message_interceptors() -> boolean().
has_message_interceptors() ->
    erlang:function_exported(rabbit_msg_interceptor, add, 1).
